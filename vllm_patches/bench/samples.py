"""The built-in data. Everything in it is invented, so a model can only answer by reading."""

# For the demo, the tests and the benchmarks. One revision, so that their results can be repeated.
MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"

DOCUMENTS = {
    "lighthouse": (
        "The lighthouse on Skerry Point was finished in 1861, after three wrecks in a single winter. It is "
        "built of pink granite, shipped from the mainland in numbered blocks, and stands 41 metres above the "
        "high tide. The first lamp burned rapeseed oil and had to be wound by hand every two hours. Three "
        "keepers lived at the station with their families, and a supply boat called on the first Monday of "
        "each month when the weather allowed. A foghorn was added after the turn of the century, to the "
        "lasting annoyance of the nearest farm. The light shows two white flashes every fifteen seconds and "
        "can be seen from 22 nautical miles away. It was automated in 1974. The keepers' cottages stood "
        "empty for twenty years, until a trust repaired the roofs and reopened them as a bird observatory. "
        "Visitors may climb the tower on summer weekends, though the causeway floods for about four hours "
        "around each high tide."
    ),
    "railway": (
        "The Tarn Valley Railway is a narrow-gauge line that runs for 19 kilometres from the harbour at "
        "Oxmouth to the village of High Tarn. It was built to carry slate, and for sixty years loaded wagons "
        "rolled down by gravity while horses hauled the empty ones back. Steam engines arrived late, and "
        "only four were ever bought. The line crosses eleven bridges and passes through one tunnel, which is "
        "so low that the carriages were built without roof vents. When the quarries closed, the rails were "
        "left in place because nobody would pay to lift them. Volunteers began clearing the track in 1968 "
        "and ran their first train five years later. Today the journey takes 75 minutes, with a stop for "
        "water at Alder Halt. The oldest working engine is named Kestrel and is painted dark green. Trains "
        "run daily from April to October, and bicycles travel free in the guard's van."
    ),
    "cheese": (
        "Marrow Blue is a soft cheese made on five farms in the Fenwick Hills. It is made from goat's milk, "
        "which is warmed in copper vats within two hours of the morning milking. The curd is ladled into "
        "moulds without pressing, salted by hand on the second day and pierced with steel needles on the "
        "tenth, so that air can reach the mould. Each wheel weighs about two kilograms. The wheels are then "
        "wrapped in chestnut leaves and ripened for nine weeks in a disused lead mine, where the air stays "
        "cold and damp all year. The makers turn them twice a week and reject any that crack. The finished "
        "cheese is pale, with thin grey veins and a taste that is often compared to walnuts. Local custom is "
        "to eat it with pickled pears. Most of the year's output is sold at the autumn fair, and very little "
        "ever leaves the county."
    ),
    "observatory": (
        "The Mount Ansel Observatory sits on a dry ridge at an altitude of 2,740 metres, where the sky is "
        "clear on about 290 nights a year. Its main telescope has a mirror 3.2 metres across, which was "
        "carried up the mountain on a purpose-built trailer at walking pace. The mirror is washed every "
        "spring and given a fresh coat of aluminium every third year. The observatory is best known for its "
        "survey of comets, which has found more than sixty. Staff work in shifts of eight nights and sleep "
        "in a lodge whose windows have iron shutters. To keep the sky dark, the three nearest towns agreed "
        "to fit amber street lamps that point only downwards. Power comes from solar panels on the southern "
        "slope, and water is brought up by lorry once a week. The greatest danger to the site is wildfire, "
        "so a herd of sheep is kept to graze the scrub around the domes."
    ),
    "library": (
        "The Corvin Street Library opened in 1908 in a building that had been a biscuit factory. The old "
        "ovens are still in the basement, where they now hold rolled maps. The library owns about 140,000 "
        "books and is known for its collection of seed catalogues, the largest in the country. The main "
        "reading room has seats for ninety people under a glass roof, and talking is permitted there only on "
        "Saturdays. Members may borrow twelve books at a time for three weeks. Fines were abolished some "
        "years ago, after which more books came back on time than before. A flood in 1953 ruined the whole "
        "of the newspaper archive, and since then nothing on paper has been shelved below knee height. The "
        "library also lends tools, cake tins and telescopes. Its cafe, which occupies the former loading "
        "bay, still bakes a ginger biscuit from the factory's own recipe."
    ),
    "ferry": (
        "The Lake Orrin ferry has linked the towns of Eastwick and Pell since the road bridge was judged too "
        "costly to build. The present boat, the Heron, entered service in 2019 and runs on batteries, which "
        "are charged for eight minutes at each landing. It carries 36 cars and up to 200 passengers, and the "
        "crossing takes 25 minutes. The first boat leaves Eastwick at six in the morning and the last "
        "returns shortly before midnight. Schoolchildren, doctors on call and beekeepers moving hives pay no "
        "fare, under a charter that nobody has cared to change. In hard winters a tug keeps a channel open "
        "through the ice. The service stops only for fog or for the annual swimming race, which is held in "
        "August and follows the same route. The previous boat, a diesel, is now moored at Pell and serves as "
        "a floating restaurant."
    ),
    "orchard": (
        "The Wexcombe Orchard keeps 312 varieties of apple, with two trees of each in case one should die. "
        "It was planted on the site of an airfield, and the rows still follow the line of the main runway. "
        "The soil is a heavy clay, so every tree stands on a low mound to keep its roots out of the winter "
        "wet. No sprays are used. Instead, geese patrol the rows in autumn to eat the fallen fruit and the "
        "grubs inside it. The rarest variety is the Copper Pippin, which was thought lost until a single "
        "tree was found behind a railway signal box. Picking begins in late July and goes on until November. "
        "Fruit that is not needed for study is pressed for juice in the old control tower. Each February the "
        "orchard posts cuttings, free of charge, to anyone who promises to report how they grow."
    ),
    "clock": (
        "The clock in the market square of Dunmere was made in 1722 by a firm of locksmiths who had never "
        "built one before. It has a single hand, and its face is painted blue with gilded numerals. The "
        "works are driven by two stone weights, which must be wound up every four days by turning a crank "
        "180 times. At noon a wooden fox comes out of a door above the dial and chases a hen once around a "
        "small track. The bell, which is older than the clock, was taken from a ruined abbey. By tradition "
        "the clock is kept seven minutes fast, so that traders should not miss the last coach. It has "
        "stopped only twice: once when it was struck by lightning, and once when jackdaws filled the works "
        "with twigs. The cost of its upkeep is met by the rent from a meadow that was left to the town for "
        "that purpose."
    ),
}

# The document that has the answer, the question, and the answer.
QUESTIONS = [
    ("lighthouse", "What is the lighthouse on Skerry Point built of?", "pink granite"),
    ("railway", "What was the Tarn Valley Railway built to carry?", "slate"),
    ("cheese", "What kind of milk is Marrow Blue made from?", "goat's milk"),
    ("observatory", "How wide is the main mirror of the Mount Ansel Observatory?", "3.2 metres"),
    ("library", "In what year did the Corvin Street Library open?", "1908"),
    ("ferry", "How many cars does the Lake Orrin ferry carry?", "36"),
    ("orchard", "How many varieties of apple does the Wexcombe Orchard keep?", "312"),
    ("clock", "In what year was the clock in Dunmere made?", "1722"),
    ("lighthouse", "In what year was the Skerry Point light automated?", "1974"),
    ("railway", "What is the name of the oldest working engine on the Tarn Valley Railway?", "Kestrel"),
    ("cheese", "What leaves is Marrow Blue wrapped in?", "chestnut leaves"),
    ("observatory", "What is the greatest danger to the Mount Ansel Observatory?", "wildfire"),
    ("library", "What was the building of the Corvin Street Library before?", "a biscuit factory"),
    ("ferry", "What is the name of the present Lake Orrin ferry?", "the Heron"),
    ("orchard", "What is the rarest apple in the Wexcombe Orchard?", "the Copper Pippin"),
    ("clock", "What animal chases the hen on the Dunmere clock?", "a wooden fox"),
]
