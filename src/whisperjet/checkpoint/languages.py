"""Whisper's languages, and the ways in which people name them."""

import difflib
from collections.abc import Collection

from whisperjet.errors import OptionError

_TABLE = """
en:english zh:chinese de:german es:spanish ru:russian ko:korean fr:french ja:japanese pt:portuguese tr:turkish
pl:polish ca:catalan nl:dutch ar:arabic sv:swedish it:italian id:indonesian hi:hindi fi:finnish vi:vietnamese
he:hebrew uk:ukrainian el:greek ms:malay cs:czech ro:romanian da:danish hu:hungarian ta:tamil no:norwegian th:thai
ur:urdu hr:croatian bg:bulgarian lt:lithuanian la:latin mi:maori ml:malayalam cy:welsh sk:slovak te:telugu
fa:persian lv:latvian bn:bengali sr:serbian az:azerbaijani sl:slovenian kn:kannada et:estonian mk:macedonian
br:breton eu:basque is:icelandic hy:armenian ne:nepali mn:mongolian bs:bosnian kk:kazakh sq:albanian sw:swahili
gl:galician mr:marathi pa:punjabi si:sinhala km:khmer sn:shona yo:yoruba so:somali af:afrikaans oc:occitan
ka:georgian be:belarusian tg:tajik sd:sindhi gu:gujarati am:amharic yi:yiddish lo:lao uz:uzbek fo:faroese
ht:haitian_creole ps:pashto tk:turkmen nn:nynorsk mt:maltese sa:sanskrit lb:luxembourgish my:myanmar bo:tibetan
tl:tagalog mg:malagasy as:assamese tt:tatar haw:hawaiian ln:lingala ha:hausa ba:bashkir jw:javanese su:sundanese
yue:cantonese
"""
_ALIASES = """
my:burmese ca:valencian nl:flemish ht:haitian lb:letzeburgesch ps:pushto pa:panjabi ro:moldavian ro:moldovan
si:sinhalese es:castilian zh:mandarin fa:farsi tl:filipino sl:slovene bn:bangla
jw:jv he:iw no:nb tl:fil zh:cmn
"""


def _pairs(table: str) -> list[tuple[str, str]]:
    return [(code, name.replace("_", " ")) for code, name in (entry.split(":") for entry in table.split())]


LANGUAGE_NAMES = dict(_pairs(_TABLE))
"""Code to lower-case English name, in the order of the official tokens."""
_CODES = {name: code for code, name in _pairs(_TABLE + _ALIASES)} | {code: code for code in LANGUAGE_NAMES}


def find_language(text: str, known: Collection[str]) -> str:
    """The code among `known` for a code, a locale such as en-US, a token such as <|en|>, or an English name."""
    spellings = _CODES | {_plain(code): code for code in known}
    plain = _plain(text)
    code = spellings.get(plain) or spellings.get(plain.partition("-")[0])
    if plain == "auto":
        raise OptionError("unknown language 'auto': leave the language out, and it is detected")
    if code is None:
        near = difflib.get_close_matches(plain, [name for name in spellings if spellings[name] in known], n=1)
        hint = f"did you mean {near[0]!r}?" if near else "use a code such as 'en' or a name such as 'English'"
        raise OptionError(f"unknown language {text!r}: {hint}")
    if code not in known:
        reason = "is English-only" if list(known) == ["en"] else "has no token for that language"
        raise OptionError(f"this model {reason}, so it can't take {text!r}: use a model such as large-v3 or turbo")
    return code


def _plain(text: str) -> str:
    return text.strip().removeprefix("<|").removesuffix("|>").lower().replace("_", "-")
