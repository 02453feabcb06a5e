from . import chess as chess
from ._augment import random_crop as random_crop, random_flip as random_flip
from ._batches import Batches as Batches, batches as batches
from ._datasets import fashion_mnist as fashion_mnist, load as load, mnist as mnist, read_images as read_images
from ._decoded import DecodedPictures as DecodedPictures
from ._decoding import PictureFormat as PictureFormat
from ._idx import read_idx as read_idx
from ._images import Images as Images
from ._padding import pad_to_bucket as pad_to_bucket
from ._pictures import Pictures as Pictures, pictures as pictures
from ._ragged import Padded as Padded, Ragged as Ragged
