"""Implements `tile=`, which runs a batch of any size as fixed-size tiles of one program."""

from cachekit._primitive.tiles.tiled_jaxpr import TiledJaxpr, bind_under_vmap, warn_not_tiled
