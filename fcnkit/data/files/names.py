"""What the words in a folder's or file's name say: its split, and whether it holds masks."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

IMAGE, MASK = "image", "mask"
SPLIT_WORDS = {
    "train": "train", "training": "train", "trainval": "train",
    "val": "val", "valid": "val", "validation": "val", "validate": "val", "dev": "val",
    "eval": "eval", "evaluation": "eval",  # `val` or `test`, whichever the data lacks
    "test": "test", "testing": "test", "holdout": "test",
}  # fmt: skip
_IMAGE_WORDS = "images?|imgs?|photos?|pictures?|frames|rgb|inputs?"
_MASK_WORDS = (
    "masks?|msk|labelmaps?|labels?|lbls?|annotations?|annots?|anns?|gts?|(?:ground)?truths?"
    "|segmentations?|segmaps?|segs?|trimaps?"
)
_FILLERS = "datasets?|data|sets?|splits?|dir|folder|ground|jpe?g|png"
# Pictures that are made from the labels or beside them, and are no labels themselves.
_DERIVED = re.compile(
    r"vi[sz]|visuali[sz]\w+|overlay\w*|previews?|thumb\w*|depths?|disparity|instances?"
    r"|preds?|predict\w+"
)
_KNOWN = "|".join(
    [*sorted(SPLIT_WORDS, key=len, reverse=True), _IMAGE_WORDS, _MASK_WORDS, _FILLERS]
)
_JOINED = re.compile(f"({_KNOWN})({_KNOWN})?({_KNOWN})?|(.+)(annot)")
_NNU_NET = {"Tr": " train", "Ts": " test"}
_WORD_START = r"(?:(?<![^\W\d_])|(?<=[a-z])(?=[A-Z]))"
_ROLE_WORD = re.compile(f"{_WORD_START}(?i:{_MASK_WORDS}|{_IMAGE_WORDS})(?![a-z])")
_MASK_ENDING = re.compile(rf"(?<=.){_WORD_START}(?i:{_MASK_WORDS})(?:[-_ (]*\d+\)?)?$")
TOKEN = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|.", re.DOTALL)


class Name(NamedTuple):
    split: str | None
    role: str | None  # IMAGE or MASK
    rest: str  # its other words
    is_derived: bool

    @property
    def says_nothing(self) -> bool:
        return not (self.split or self.role)

    @property
    def says_no_more(self) -> bool:
        """As `train2017` and `val_data` do, and `test_tubes` does not."""
        return not any(map(str.isalpha, self.rest))


@lru_cache(1 << 16)
def _parts(token: str) -> tuple[str, ...]:
    match = _JOINED.fullmatch(token)
    return tuple(filter(None, match.groups())) if match else (token,)


def words_of(name: str) -> list[str]:
    """In lower case. `TrainData`, `train_data` and `traindata` give the same."""
    name = re.sub(r"(?<=^images|^labels)T[rs]$", lambda match: _NNU_NET[match[0]], name)
    name = re.sub("(?i)train_?id", "trainid", name)  # Cityscapes' word for a class id
    tokens = (token.casefold() for token in TOKEN.findall(name) if token.isalnum())
    return [word for token in tokens for word in _parts(token)]


@lru_cache(1 << 16)
def role_of_word(word: str) -> str | None:
    if re.fullmatch(_MASK_WORDS, word):
        return MASK
    return IMAGE if re.fullmatch(_IMAGE_WORDS, word) else None


@lru_cache(1 << 16)
def read_name(name: str) -> Name:
    words = words_of(name)
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    if splits == {"train", "val"}:
        splits = {"train"}
    roles = set(map(role_of_word, words))
    is_derived = any(map(_DERIVED.fullmatch, words))
    role = MASK if MASK in roles else IMAGE if IMAGE in roles else None
    split = splits.pop() if len(splits) == 1 else None  # `train_test_split` holds both
    rest = " ".join(word for word in words if not re.fullmatch(_KNOWN, word))
    return Name(split, None if is_derived else role, rest, is_derived)


@lru_cache(1 << 16)
def split_of(folders: tuple[str, ...]) -> str | None:
    """The innermost folder decides. But in `val/train/` or `val/test_tubes/` it is a class."""
    names = [name for name in map(read_name, folders) if name.split]
    names.sort(key=lambda name: (name.says_no_more, name.says_no_more and name.split != "train"))
    return names[-1].split if names else None


@lru_cache(1 << 16)
def role_of(folders: tuple[str, ...]) -> str | None:
    """The innermost folder decides, but `images/` outranks a `face_masks/` inside it."""
    names = [name for name in map(read_name, folders) if name.role]
    names.sort(key=lambda name: name.says_no_more)
    return names[-1].role if names else None


def ends_as_a_mask(name: str) -> bool:
    """As `a_mask` and `a_mask_2` do, and `mask_2` does not."""
    return bool(_MASK_ENDING.search(name))


def bare_name(name: str) -> str:
    """Its words that give no role, so that `Image_01` meets `mask_01`."""
    return " ".join(re.findall(r"\d+|[^\W\d_]+", _ROLE_WORD.sub(" ", name).casefold()))


def is_derived(names: Sequence[str]) -> bool:
    return any(read_name(name).is_derived for name in names)
