"""Each order in verbs and nouns that no demonstration has. A model wrote these lists.

A wording is any verb of an order followed by any of its nouns. Design choices use
VALIDATION_SYNONYMS, and the reported results use TEST_SYNONYMS.
"""

from demos.red.rts import ATTACK, BUILD, MINE, PEASANT, RETREAT, SCOUT, TRAIN

Phrases = dict[int, tuple[list[str], list[str]]]  # an order's verbs and nouns


def pair_with_verbs(first_order: int, verbs: list[str], nouns: list[list[str]]) -> Phrases:
    return {order: (verbs, names) for order, names in enumerate(nouns, first_order)}


VALIDATION_SYNONYMS: Phrases = {
    MINE: (["harvest", "excavate"], ["rocks", "deposits"]),
    SCOUT: (["survey", "locate"], ["the foe", "the adversary"]),
    ATTACK: (["raid", "invade"], ["the foe", "the adversary"]),
    RETREAT: (["flee", "run away"], ["to cover", "from the fight"]),
    PEASANT: (["hire", "raise", "add"], ["laborers", "serfs"]),
    **pair_with_verbs(TRAIN, ["hire", "raise", "add"], [
        ["spear soldiers", "pike troops"], ["sword fighters", "fencers"], ["riders", "knights"],
        ["longbowmen", "bow soldiers"], ["drakes", "flying lizards"],
        ["siege engines", "rock launchers"],
    ]),
    **pair_with_verbs(BUILD, ["establish a", "set up a"], [
        ["military camp", "troop quarters"], ["smithy", "foundry"], ["paddock", "horse shed"],
        ["workroom", "machine shop"],
    ]),
}  # fmt: skip
TEST_SYNONYMS: Phrases = {
    MINE: (["dig", "extract"], ["minerals", "metal"]),
    SCOUT: (["explore", "spy on"], ["the opponent", "the rival"]),
    ATTACK: (["assault", "strike"], ["the opponent", "the rival"]),
    RETREAT: (["withdraw", "pull out"], ["to safety", "from the battle"]),
    PEASANT: (["recruit", "enlist", "spawn"], ["villagers", "farmers"]),
    **pair_with_verbs(TRAIN, ["recruit", "enlist", "spawn"], [
        ["pikemen", "spear fighters"], ["swordsmen", "blade warriors"],
        ["horsemen", "mounted troops"], ["bowmen", "arrow shooters"],
        ["wyverns", "fire-breathing beasts"], ["trebuchets", "stone throwers"],
    ]),
    **pair_with_verbs(BUILD, ["erect a", "assemble a"], [
        ["garrison", "infantry camp"], ["forge", "metalworks"], ["horse barn", "corral"],
        ["factory", "craft shop"],
    ]),
}  # fmt: skip
