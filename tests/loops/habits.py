"""Ways to write loops and branches. Each function takes 24 floats and 24 integers from 0 to 9."""

import collections
import contextlib
import dataclasses
import itertools
import math

import numpy as np

ROLLED, UNROLLED = [], []
PLACES = tuple(i * i % 24 for i in range(130))
PAIRS = [(i * 7 % 24, i / 8) for i in PLACES]


def rolled(function):
    ROLLED.append(function)
    return function


def unrolled(function):
    UNROLLED.append(function)
    return function


@rolled
def ranges_of_any_step(x, k):
    y = np.zeros(len(x))
    for i in range(len(x) - 1, 0, -2):
        y[i - 1] = y[i] + x[i]
    for i in reversed(range(1, len(x), 2)):
        y[i] += i * x[-i]
    for i in range(len(x)):
        for j in range(i, len(x), i + 1):
            y[j] += x[i - 3] / (j + 1)
    return y, i, j


@rolled
def arrays_enumerated_and_zipped(x, k):
    total, table = 0, np.outer(x, x[:3])
    for n, (value, row, count) in enumerate(zip(x, table, k[2:], strict=False), 1):
        row *= n
        total += value * row.sum() + count
    for i, j in np.ndindex(table.shape):
        table[i, j] -= j
    for i, j in itertools.product(range(12), range(3)):
        table[2 * i, j] += table[i, 2 - j]
    return total, table


@rolled
def jumps(x, k):
    total = 0.0
    for i in range(len(x)):
        if k[i] == 3:
            continue
        for j in range(i):
            if x[j] > 1:
                break
            if k[j] % 2:
                continue
            total += x[j]
        else:
            total *= 0.5
        if total > 2:
            break
    return float(total), i


@rolled
def early_returns(x, k):
    def find(wanted):
        for i in range(len(k)):
            for j in range(i):
                if k[i] + k[j] == wanted:
                    return i, j
        return -1, -1

    def sign(value):
        if value > 0.5:
            return 1
        elif value < -0.5:
            return -1
        return 0

    with np.errstate(all="ignore"):
        return find(17), find(40), sign(x[0]) + 3 * sign(x[1])


@rolled
def whiles(x, k):
    low, high, ordered = 0, len(x), np.sort(x)
    while low < high:
        middle = (low + high) // 2
        if ordered[middle] < 0.3:
            low = middle + 1
        else:
            high = middle
    n, steps = int(k[0]) + 20, 0
    while True:
        if n == 1:
            break
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    while (gap := abs(x[steps % 24])) > 1 and steps:
        steps -= 1
    t = 0.0
    while t < 1:
        t += 1 / 32
        x = x * (1 - t / 8)
    for n in itertools.count(1):
        if gap * n > 5 or n > 1000:
            break
    return low, steps, gap, t, x, n


@rolled
def insertion_sort(x, k):
    for i in range(1, len(x)):
        held, j = x[i], i - 1
        while j >= 0 and x[j] > held:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = held
    for i in range(len(k)):
        for j in range(len(k) - 1 - i):
            if k[j] > k[j + 1]:
                k[j], k[j + 1] = k[j + 1], k[j]


@rolled
def conditions_in_expressions(x, k):
    y = np.zeros(len(x))
    for i in range(len(x)):
        inside = -1 < x[i] <= 0.5 < k[i]
        y[i] = x[i + 1] if i + 1 < len(x) and not inside else max(x[i], 0) + min(k[i], 4, i)
        if inside is True or (k[i] or 5) == 5:
            y[i] -= 1
    return y, max(x), min(v * v for v in x), any(v > 2 for v in x), all(v < 9 for v in k)


@rolled
def comprehensions(x, k):
    squares = [v * v + i for i, v in enumerate(x)]
    table = np.array([[x[i] * j for j in range(10)] for i in range(12)])
    chosen = [(i, v) for i, v in enumerate(x) if v > 0]
    return squares, table, sum(x[i] * k[i] for i in range(len(x))), sum(k), chosen, squares[3]


@rolled
def lists_filled_in_loops(x, k):
    path, peaks, rows = [1.0], [], []
    state = x[:3]
    for i in range(1, len(x) - 1):
        path.append(path[-1] * 0.5 + x[i])
        if x[i - 1] < x[i] > x[i + 1]:
            peaks.append(i)
        state = state * 0.9 + x[i]
        rows.append(state)
    path.append(len(peaks) + 0.5)
    return np.array(path), peaks, np.stack(rows), np.mean(path), np.concatenate(rows), rows[-1]


@rolled
def a_list_without_a_bound(x, k):
    times, t = [], 0.0
    while t < 30:
        t += abs(x[len(times) % 24]) * 0.02
        times.append(t)
    return np.array(times), len(times)


@rolled
def swapped_arguments(x, k):
    y = np.zeros_like(x)
    for _ in range(11):
        y[1:-1] = (x[:-2] + x[2:]) / 2
        x, y = y, x
    return x, y


@rolled
def swapped_until_converged(x, k):
    y, change = x.copy(), 1.0
    while change > 0.02:
        y[1:-1] = (x[:-2] + x[2:] + x[1:-1]) / 3
        change = np.abs(x - y).max()
        x, y = y, x
    return x + 0


@rolled
def three_buffers_in_a_nest(x, k):
    a, b, c = x.copy(), x * 2, x * 3
    for i in range(10):
        for _ in range(k[i]):
            c[1:] = (a[:-1] + b[1:]) / 2
            a, b, c = b, c, a
    return a, b, c


@rolled
def types_that_change(x, k):
    narrow, total, rows, best, before = x.astype(np.float32), 0, 0, math.inf, None
    for i in range(len(x)):
        total += narrow[i]
        rows += x[:3] * i
        if narrow[i] < best:
            best, where = narrow[i], i
        if before is not None:
            rows[0] -= before
        before = x[i]
    return total, rows, best, where


@rolled
def a_name_from_the_step_before(x, k):
    total = 0.0
    for i in range(len(x)):
        if i > 0:
            total += last * x[:i].max()  # noqa: F821
        last = x[i]  # noqa: F841
    return total


@dataclasses.dataclass
class Body:
    position: np.ndarray
    speed: float = 0.0

    def advance(self, force):
        self.speed += force * 0.1
        self.position = self.position + self.speed


Pair = collections.namedtuple("Pair", "low high")


@rolled
def state_in_objects(x, k):
    body, table, pair, calls = Body(x[:2]), {"sum": 0.0}, Pair(0.0, 0.0), 0
    window, other = collections.deque([0.0, 0.0], maxlen=2), Body(x[2:4])

    def note():
        nonlocal calls
        calls += 1

    for value in x:
        body.advance(value)
        window.append(value)
        other = Body(other.position * 0.5 + window[0], other.speed + 1)
        if value > 0:
            table["sum"] += value
            note()
        pair = Pair(min(pair.low, value), max(pair.high, value))
    return body.position, body.speed, table, pair, calls, other.position, other.speed


@rolled
def maths_on_elements(x, k):
    total, code = 0.0, 7
    for i in range(len(x)):
        v = float(x[i])
        total += math.exp(-v * v) / math.sqrt(1 + i) + math.atan2(x[i], 2) + abs(v) ** 1.5
        total += math.floor(3 * v) + round(v) + v % 0.7 + math.log(2 + k[i], 3) + np.sin(i)
        code = (code * 1103515245 + 12345 + int(k[i])) % (1 << 31) ^ (i & 3) << 2
    return total, code


@rolled
def indices_from_data(x, k):
    counts, table = np.zeros(10, np.int32), np.zeros((10, 24))
    for i in range(len(k)):
        counts[k[i]] += 1
        table[k[i], i] = x[k[i] - 5]
        table[k[i]][k[-i]] += 1
        table[int(abs(x[i]))] *= 0.5
    return counts, table


@rolled
def bounds_from_data(x, k):
    total = 0.0
    for i in range(k[0], k[1] + 12):
        for j in range(k[i], -1, -(k[2] + 1)):
            total += x[j] * i
    for i in range(len(x)):
        total += x[max(0, i - 3) : i + 1].mean() + x[i + 1 :].sum()
    return total


@rolled
def branches_on_whole_arrays(x, k):
    if x.sum() > 0:
        x[::2] = 0
        y = np.cumsum(x)
    elif float(x[0]) > 0:
        y = x * 2
    else:
        y = np.sort(x)
    return y if k.max() > 8 else -y


@rolled
def a_short_loop_that_ends_early(x, k):
    for scale in (0.5, 1.0, 2.0, 4.0):
        if abs(x[0]) * scale > 1:
            break
        x = x * scale
    for i in range(4):
        if k[i] > 5:
            return x + i
    return x + scale


@rolled
def independent_steps(x, k):
    table, y = np.zeros((24, 24)), np.zeros(22)
    for i in range(24):
        for j in range(24):
            if k[i] > k[j]:
                table[j, i] = x[i] - x[j] * j
            else:
                table[j, i] = np.exp(x[k[j]])
    for i in range(22):
        y[i] = x[i : i + 3] @ table[i, :3]
    for i in range(12):
        x[2 * i : 2 * i + 2] *= y[i]
    return table, y


@rolled
def a_write_under_two_names(x, k):
    y = x
    for i in range(10):
        y[i] += 1
        y = y * 0.5
    return y


@unrolled
def a_list_indexed_by_the_step(x, k):
    layers = [x * n for n in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10)]
    for i in range(10):
        x = np.tanh(x + layers[i])
    return x


@unrolled
def a_growing_dict_and_an_iterator(x, k):
    table, names = {}, iter("abcdefghijkl")
    for i in range(10):
        table[next(names)] = x[i]
    return table


@rolled
def long_lists_of_numbers(x, k):
    total = 0
    for place, weight in PAIRS:
        x[place] += weight * x[place - 1]
    for n, place in enumerate(reversed(PLACES)):
        total += place * n
    return total, place, weight


@unrolled
def a_list_that_changes_while_it_is_read(x, k):
    weights = [0.5] * len(PLACES)
    for weight in weights:
        x *= weight
        weights[5] = 2.0
    return x


@unrolled
def a_growing_array(x, k):
    y = x[:1]
    for i in range(10):
        y = np.append(y, y[-1] + x[i])
    return y


@unrolled
def one_array_appended_again_and_again(x, k):
    frames = []
    for i in range(10):
        x[i] = i
        frames.append(x)
    return np.array(frames)


@unrolled
def a_view_kept_across_writes(x, k):
    table = x.reshape(12, 2)
    before = table[0]
    for i in range(1, 12):
        table[i - 1] += 1
        table[i] += before
        before = table[i]


@unrolled
def a_count_needed_as_a_shape(x, k):
    count = 0
    for _ in range(10):
        x = x * 0.5
        count += 1
    return x.reshape(count + 2, -1), "-" * count


@unrolled
def numbers_alone(x, k):
    a, b, size = 0, 1, 1
    for _ in range(200):
        a, b = b, a + b
    while size < 1000:
        size *= 2
    return x * (a % 1000), np.zeros(size)


@unrolled
def a_table_of_lists(x, k):
    table = [[0.0] * 3 for _ in range(len(x))]
    for i in range(1, len(x)):
        for j in range(3):
            table[i][j] = table[i - 1][j] + x[i] * j
    return table[-1][-1]


@unrolled
def items_changed_after_they_are_appended(x, k):
    first = [x[0], x[1]]
    during, after, before, arrays = [], [], [first], []
    for v in x:
        during.append(record := {"value": v})
        record["value"] = -v
    for v in x:
        after.append(last := [v, v])
    for v in x:
        before.append([v, v])
    for v in x:
        arrays.append(scaled := x * v)
        scaled += 1
    first[0] = last[1] = x[2]
    return during, after, before, arrays


@unrolled
def arrays_written_through_a_list(x, k):
    sums, pairs = [np.zeros(3) for _ in range(10)], [x[i : i + 2] for i in range(0, 24, 2)]
    for i in range(10):
        sums[i] += x[i]
    for pair in pairs:
        pair *= 2
    return sums


@rolled
def a_least_integer_that_starts_infinite(x, k):
    least, most = math.inf, -1
    for v in k.astype(np.uint8):
        least = min(least, v)
        if v > most:
            most = v
    return float(least), int(most)


@rolled
def none_and_strings_that_the_data_chooses(x, k):
    status, found, total = "exhausted", None, None
    for i in range(len(x)):
        if x[i] > 0.5:
            if total is None:
                total = x[i]
            else:
                total += x[i]
        if x[i] > 1.3:
            status, found = "found", i
            break
        if x[i] < -1.5:
            status = "failed"
            break
    if status == "failed":
        return "nothing", None, total
    if found is not None:
        x[found] = 0
    return status, found, total


@rolled
def a_none_that_is_used_as_it_is(x, k):
    last = None
    for i in range(len(x)):
        x[i] += 0.1
        if x[i] > 1.6:
            last = i
    return [last]


@rolled
def members_and_first_matches(x, k):
    kept = []
    for i, v in enumerate(k):
        if v in (1, 3, 5) and i not in {2, 4}:
            kept += [i, -i]
        elif v not in k[:3]:
            kept.extend((i, i))
    return kept, next((i for i, v in enumerate(x) if v > 1.6), -1)


@rolled
def elements_with_their_indices(x, k):
    for table in (x.reshape(4, 6), x[:4].reshape(2, 2)):
        for (i, j), v in np.ndenumerate(table):
            table[i, j] = v * i + table[i - 1, j]


PRICES = (3, 1, 4, 1, 5, 9, 2, 6, 5, 3)


@rolled
def tables_indexed_by_the_data(x, k):
    weights = [0.5, -1.0, float(x[0])]
    for i, v in enumerate(k):
        x[i] *= weights[v % 3 - 1]
    return sum(PRICES[int(v)] for v in k)


@unrolled
def slices_of_unequal_lengths_collected(x, k):
    parts = []
    for i in range(10):
        parts.append(x[k[i] : 12])
    return [part.sum() for part in parts]


@unrolled
def a_selection_that_shrinks(x, k):
    for _ in range(9):
        x = x[x > x.min()]
    return x


def _sift_down(x, i):
    while True:
        child = 2 * i + 1
        if child >= len(x) or x[i] >= x[child]:
            return
        x[i], x[child] = x[child], x[i]
        i = child


@rolled
def constants_that_only_a_loop_assigns(x, k):
    _sift_down(x, k[0])
    for _ in range(k[1] + 1):
        unit = "m"
    return unit


Outcome = collections.namedtuple("Outcome", "step reason")


def _peak(x):
    best = None
    for v in x:
        if best is None or v > best:
            best = v
    return len(x), {"peak": best}


@rolled
def containers_returned_from_several_places(x, k):
    for i in range(len(x)):
        x = x * 0.9
        if x[i] > 1.1:
            return {"x": x, "ok": True, "outcome": Outcome(i, "large")}
        if k[i] == 9:
            return {"x": -x, "ok": False, "outcome": Outcome(i, "nine")}
    return {"x": x + _peak(x)[1]["peak"], "ok": False, "outcome": Outcome(-1, None)}


@rolled
def lists_as_stacks(x, k):
    waiting, following = [], np.full(len(x), -1)
    for i in range(len(x)):
        while waiting and x[waiting[-1]] < x[i]:
            following[waiting.pop()] = i
        waiting.append(i)
    return following, waiting.pop(), waiting


@rolled
def maths_of_integers_and_closeness(x, k):
    table, near = np.zeros((len(k), 3), int), 0
    for i in range(len(k)):
        root = 3037000499 - k[i]
        table[i] = math.gcd(k[i] - 4, 6), math.lcm(k[i], -4), math.isqrt(root * root - i % 2)
        near += math.isclose(x[i], 0.1, abs_tol=0.5) + math.isclose(x[i], x[0], rel_tol=0.6)
    return table, near, math.isclose(x[0], math.inf), (x > 0).item(3), (x > 2).any().item()


@rolled
def lists_that_change_while_they_are_the_loops_own(x, k):
    depth, queue = np.full(len(k), -1), [0]
    depth[0] = 0
    for node in queue:
        for other in range(len(k)):
            if (k[node] + other) % 7 == 0 and depth[other] < 0:
                depth[other] = depth[node] + 1
                queue.append(other)
    values, total = [], 0.0
    for v in x:
        values.append(v)
    for v in values:
        total += v
        if v > 1:
            values.append(v - 1)
        elif v < -1:
            values.pop()
    return depth, queue, total


@rolled
def a_table_of_pairs_indexed_by_the_data(x, k):
    moves, place, total = [(0, 1.5), (1, 0.0), (-2, -1.0)], 0, 0.0
    for v in k:
        step, weight = moves[v % 3]
        place, total = place + step, total + weight * x[place % 24]
    return place, total


@rolled
def counts_that_start_at_numpys_integers(x, k):
    start, total = np.array(k[0]), 0
    for i, _ in enumerate(x, start):
        start += 1
        total += i
    for i, _ in enumerate(x, np.int8(120)):
        total += i
    return total


@unrolled
def closures_of_a_comprehension(x, k):
    return [lambda: v for v in x][0]()  # noqa: B023, RUF015


@unrolled
def a_store_into_a_filled_list_that_is_being_read(x, k):
    values, total = [v * 2 for v in x], 0.0
    for i, v in enumerate(values):
        total += v * i
        values[-1] = x[0]
    return total


@rolled
def a_sum_of_the_states_of_one_array(x, k):
    def advance():
        x[:] = x * 0.5
        return x

    return sum(advance() for _ in range(20)), sum(advance() for _ in range(3))


@rolled
def reductions_of_the_states_of_one_object(x, k):
    seen, best = [x[0]], x[:1].copy()

    def grown():
        seen.append(x[len(seen)])
        return seen

    def halved():
        best[:] = best * 0.5
        return best

    for i in range(1, len(x)):
        x[i] += x[i - 1]
    joined = sum((grown() for _ in range(3)), [])  # noqa: RUF017
    pair = sum(((halved(),) for _ in range(2)), ())
    lowest = min((len(grown()) for _ in range(3)), key=lambda n: n - 2 * len(seen))
    return np.array(joined), pair, lowest


@rolled
def a_function_of_ones_own_named_sum(x, k):
    def sum(items):
        return next(items) + next(items)

    for i in range(1, len(x)):
        x[i] += x[i - 1]
    return sum(x[i] for i in range(100))


@rolled
def a_generator_that_changes_the_start_of_its_sum(x, k):
    for i in range(1, len(x)):
        x[i] += x[i - 1]
    start = x[:2].copy()

    def step():
        start[:] = start * 2 + 1
        return x[:2]

    numbers = sum((len(step()) for _ in range(2)), start=start)
    return numbers, sum((step() for _ in range(3)), start)


@rolled
def the_order_of_a_generator_and_the_arguments_after_it(x, k):
    for i in range(1, len(x)):
        x[i] += x[i - 1]
    count = [0]

    def counted():
        count[0] += 1
        return count[0]

    total = sum((counted() * 10 for _ in range(counted())), counted())
    lowest = min((counted() for _ in range(counted())), default=counted())
    return total, lowest, next((i for i in range(counted(), 99)), counted())


@rolled
def a_long_sum_with_a_start(x, k):
    return sum((x[i : i + 2] for i in range(len(x) - 1)), np.zeros(2))


@rolled
def generators_that_are_not_taken_at_once(x, k):
    def list(items):
        return [*items, *items]

    for i in range(1, len(x)):
        x[i] += x[i - 1]
    seen, options = [], {"key": lambda _: len(seen)}
    with contextlib.suppress(TypeError):
        sum(seen.append(item) or item for item in (0, "a", 2))
    last = max((seen.append(i) or i for i in range(3)), **options)
    return list(i for i in range(2)), len(seen), last
