"""The parameters of a subfunction call, its label and reporter, and the current call mode."""

from cachekit._calls.info import PRIMITIVE_NAME, CallInfo, SubfunctionState
from cachekit._calls.label import CallLabel
