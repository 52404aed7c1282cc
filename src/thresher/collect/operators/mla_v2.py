"""An MLA module on the caches of `attention_v2`."""

from functools import partial

from thresher.collect.operators import attention_v2, latent

prepare = partial(latent.prepare, latent.generic_layer, attention_v2.allocate)
