"""The primitive of decoding, for calls that take no gradient."""

from cukern._ops.decode import cuda, reference
from cukern._primitive import Primitive

forward = Primitive("attention_decode", reference.forward, cuda.forward)
