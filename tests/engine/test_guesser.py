from nexamux.engine.guesser import Guesser

TEXT = list(range(150_000, 150_040))


def test_a_longer_match_earns_more_guesses():
    guesses = {matched: Guesser().guess([*TEXT, 7, *TEXT[:matched]]) for matched in (3, 4, 6, 12)}
    assert guesses == {3: [], 4: TEXT[4:5], 6: TEXT[6:9], 12: TEXT[12:19]}


def test_the_latest_match_wins_and_a_loop_goes_on():
    guesser = Guesser()
    tokens = [1, 2, 3, 4, 50, 1, 2, 3, 4, 60, 1, 2, 3, 4]
    assert guesser.guess(tokens) == [60]
    assert guesser.guess(tokens + [8, 9] * 7) == [8, 9, 8, 9, 8, 9, 8]
