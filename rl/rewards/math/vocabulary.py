"""The English words that bear on a value: numbers, scales, units, functions and doubts."""

import string


def _aliases(table: str) -> dict[str, str]:
    """Maps each word of each comma-separated group to the group's first word."""
    groups = [group.split() for group in table.split(",")]
    return {word: group[0] for group in groups for word in group}


_UP_TO_19 = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen""".split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
NUMBER_WORDS = {word: number for number, word in enumerate(_UP_TO_19)}
NUMBER_WORDS |= {word: 10 * tens for tens, word in enumerate(_TENS, start=2)}

SCALES = {
    "dozen": 12,
    "hundred": 10**2,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "mln": 10**6,
    "mio": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "bn": 10**9,
    "trillion": 10**12,
    "quadrillion": 10**15,
    "百": 10**2,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
}
MONEY_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9}  # only in an amount such as $5M

CURRENCIES = _aliases(
    """$ dollar usd, ¢ cent, € euro eur, £ gbp, ¥ yen yuan jpy cny rmb 元, ₹ rupee rs inr, ₽ ruble, ₩ krw, ₺ lira,
    ₪ shekel, ₫ vnd, ฿ baht, chf franc, cad, aud, kr, zł pln"""
)
MEASURES = CURRENCIES | _aliases(
    """m meter metre 米, km kilometer kilometre, cm centimeter centimetre 厘米, mm millimeter millimetre, nm nanometer,
    μm micrometer micron, dm decimeter, inch inches in, ft foot feet, yd yard, mi mile, acre, ha hectare, unit,
    g gram gramme gm, kg kilogram kilo, mg milligram, lb pound, oz ounce, ton tonne, L l liter litre,
    mL ml milliliter millilitre cc, gal gallon, qt quart, pint, cup, tsp teaspoon, tbsp tablespoon, s sec second,
    ms millisecond, min minute, h hr hour, day, week wk, month, year yr, ° degree deg 度, rad radian, N newton,
    kN kilonewton, J joule, kJ kilojoule, cal calorie, kcal kilocalorie, eV, keV, MeV, W watt, kW kilowatt,
    MW megawatt, mW milliwatt, kWh, V volt, mV millivolt, kV kilovolt, A amp ampere, mA, Ω ohm, Hz hertz, kHz, MHz,
    GHz, Pa pascal, kPa, MPa, atm, psi, mol mole, K kelvin, C coulomb, byte, KB kB kilobyte, MB megabyte, GB gigabyte,
    TB terabyte, mph, kph kmh kmph, mpg, rpm"""
)

FUNCTIONS = set("sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh log ln exp sqrt gcd lcm".split())
GREEK = set("pi alpha beta theta phi lambda sigma omega".split())
MONTHS = "january february march april may june july august september october november december".split()

# After a number, each of these makes it another value, so it is never dropped as the name of what is counted.
OPERATIONS = set(
    """plus minus over divided multiplied squared cubed factorial root power than negative remainder mod modulo base
    half halves third thirds fourth fourths fifth fifths sixth sixths seventh sevenths eighth eighths ninth ninths tenth
    tenths hundredth hundredths thousandth thousandths repeating recurring doubled tripled halved percent permille
    infinity am pm bc bce mil tens raised""".split()
)
DOUBTS = set("or not no never maybe perhaps possibly either unless wrong incorrect false isn't".split())
DIRECTIONS = set("left right up down north south east west above below before after clockwise counterclockwise".split())
# What follows one of these is about the sentence, and not part of a unit.
CLAUSE_WORDS = set(
    """a an the of in on at to for from with by as is are was were be and but so if when while that which who because
    since after before each every all total altogether overall left remain remaining now then there
    it they he she we i will would can do does did has have had exactly approximately respectively only""".split()
)


def measure(word: str) -> str | None:
    """The symbol of the unit that the word names. Letter case counts only in short symbols, as in mW and MW."""
    spellings = [word]
    if len(word) > 2 or word.lower() in ("km", "cm", "kg", "ml", "ft", "rs"):
        spellings.append(word.lower())
    if len(word) > 2 and word != "has":
        spellings.append(word.lower().removesuffix("s"))
    return next((MEASURES[spelling] for spelling in spellings if spelling in MEASURES), None)


def scale(word: str) -> int | None:
    return SCALES.get(word.lower().removesuffix("s"))


def month(word: str) -> int | None:
    """The number of the month that the word names, in full or in short."""
    word = word.lower()
    return next((number for number, name in enumerate(MONTHS, 1) if word in (name, name[:3], name[:4])), None)


def changes_value(word: str) -> bool:
    """Whether a number means something else with this word after it."""
    word = word.lower()
    return bool(scale(word)) or any(word in words for words in (OPERATIONS, NUMBER_WORDS, FUNCTIONS, GREEK))


def could_be_product(letters: str) -> bool:
    """Whether a run of letters may be variables side by side, as `xy`, `abc` and `mgh` may, and `seat` may not."""
    if not letters.isascii():
        return False
    has_vowel = any(letter in "aeiouAEIOU" for letter in letters)
    return len(letters) <= 2 or not has_vowel or letters in string.ascii_lowercase
