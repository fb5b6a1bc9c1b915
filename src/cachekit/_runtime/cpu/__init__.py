"""The native CPU boundary: the C++ FFI handlers, and the Python that drives them."""
