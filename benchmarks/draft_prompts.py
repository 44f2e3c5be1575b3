"""Natural prompts of three kinds, written for this benchmark by a model."""

CHAT = [
    "Why does bread go stale faster in the fridge than on the counter?",
    "I have three days in Lisbon and dislike crowds. How should I spend them?",
    "My teenager wants to quit the piano after six years. What should I say to her?",
    "Explain the difference between a virus and a bacterium to a ten-year-old.",
]

_EDITS = {
    "Add type hints and a docstring to this function": """\
def merge_intervals(intervals):
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged""",
    "Rename the variable `d` to `counts` in this code": """\
def top_words(path, limit):
    d = {}
    with open(path) as file:
        for line in file:
            for word in line.lower().split():
                d[word] = d.get(word, 0) + 1
    return sorted(d, key=d.get, reverse=True)[:limit]""",
    "Rewrite this JavaScript with async and await": """\
function loadUser(id) {
  return fetch("/api/users/" + id)
    .then(response => response.json())
    .then(user => {
      console.log("loaded", user.name);
      return user;
    });
}""",
    "Make `withdraw` raise ValueError when the balance is too low": """\
class Account:
    def __init__(self, owner, balance=0):
        self.owner = owner
        self.balance = balance

    def deposit(self, amount):
        self.balance += amount

    def withdraw(self, amount):
        self.balance -= amount""",
}
EDITING = [f"{task}:\n\n```\n{code}\n```" for task, code in _EDITS.items()]

_ARTICLES = [
    "The town council voted on Tuesday to close the old stone bridge to cars for eighteen months. "
    "Engineers found in March that floods had washed out the ground beneath two of its five piers. "
    "Repairs will cost about four million, of which the region pays half. Walkers and cyclists may "
    "still cross, and a shuttle bus will run every twenty minutes over the ring road. Shop owners "
    "on the east bank fear that they will lose customers, and have asked for lower rents until the "
    "bridge opens again. The mayor promised an answer by the end of the month.",
    "A honeybee colony survives the winter without hibernating. When the air cools, the workers "
    "gather in a tight ball around the queen and shiver their flight muscles to make heat. Bees on "
    "the outside form an insulating shell, and slowly trade places with those inside. The cluster "
    "creeps upward through the hive, eating the honey that was stored in summer. A colony may need "
    "twenty kilograms to reach spring. Damp is more dangerous than cold, so beekeepers leave a gap "
    "for air, and they avoid opening the hive before the first flowers appear.",
    "Thanks for joining the planning call. We agreed to move the release from May to June, because "
    "the payment provider has changed its interface and the migration is taking longer than "
    "expected. The design team will use the extra time to simplify the sign-up form, which a third "
    "of new visitors abandon. Support asked for a week of training before launch. The budget stays "
    "as it is, so the planned video campaign is cancelled. Please send your revised estimates by "
    "Friday, and tell me early if holidays will affect your part.",
    "Before standard time, every town set its clocks by the sun, so noon came a few minutes later "
    "with each step to the west. That troubled nobody until railways began to publish timetables. "
    "Passengers missed connections, and trains that shared a track sometimes collided because "
    "their crews carried different times. The companies therefore adopted a common time, and sent "
    "it along the line by telegraph. Many towns resisted, and some clocks showed two minute hands. "
    "Governments made the new time official only decades later.",
]
SUMMARISING = [f"Summarise this text in a short paragraph.\n\n{text}" for text in _ARTICLES]

KINDS = {"chat": CHAT, "editing code": EDITING, "summarising": SUMMARISING}
