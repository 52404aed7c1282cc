"""An MLA module on the caches of `attention_v1`."""

from functools import partial

from thresher.collect.operators import attention_v1, latent

prepare = partial(latent.prepare, latent.generic_layer, attention_v1.allocate)
