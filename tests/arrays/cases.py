"""Lines of NumPy code, by family, over the arrays of `harness.DATA`."""

# ruff: noqa: E501
from tests.arrays.harness import lines

# These agree with NumPy bit for bit.
EXACT = {
    "promotion": lines("""
u + 1, u + 1.0, u * True, u + np.int8(1), u + n[0, 0], u / 2, u // 2, -u, 2 - u
f + 1e-3, f * np.float64(2), f + s, h * 0.1, h + f, h + n, b + b, b * b, b + 1, b * 1.5
u < 300, u > -1, u == 1000, 300 <= u, n != 2**40, u >= 128, n < 2.5, f > 0.1
i < k.astype(np.uint64), k.astype(np.uint64) >= i, i == i.astype(np.uint64), i != i.astype("u8")
f.astype(bf16) * 2, f.astype(bf16) + f, f.astype(bf16) + f.astype(bf16), f.astype(bf16) > 0.5
np.add(n, n, dtype=np.float32), np.add(m, m, dtype=np.int8, casting="unsafe"), np.add(1, s)
f**2, f**-1, abs(f) ** 0.5, f**0, f**1, n**2, n**3, b**2, u**5, 2**k, n ** abs(n)
m + [1, 2, 3, 4, 5], host.arange(5) * f, (1, 2, 3, 4, 5) - n, m == None
np.logical_and(m, 2), np.logical_or(n, 0.0), np.logical_not(f), np.logical_xor(n, b)
divmod(n, 4), divmod(7.5, m), n % -3, m // 0.25, n << 2, 1 << k, ~b, +n, abs(n)
np.multiply.outer(v, w), np.subtract.outer(n, 1), np.equal.outer(i, k)
"""),
    "elements": lines("""
np.where(b, m, 0), np.where(b, f, 2.5), np.where(n, 1, 0), np.where(b, n, 0.5), np.where(u, u, 255)
np.select([m > 1, m > 0], [f, n], -1), np.choose(k, [v, w, 1, 2.5]), np.choose(i, [v, w], mode="wrap")
np.clip(m, -0.5, 0.5), f.clip(0), f.clip(max=m), np.clip(u, -5, 300), np.clip(n, 1, 2.5)
np.round(m * 9), m.round(2), f.round(1), np.around(n * 7, -1), round(s[()]), np.fix(m * 3)
np.nan_to_num(nans), np.nan_to_num(m / (n * 0), posinf=3), np.isposinf(m / 0), np.isneginf(m / 0)
np.isclose(m, f, atol=0.5), np.isclose(nans, nans, equal_nan=True), np.isclose(n, 2), np.allclose(m, m)
np.array_equal(n, n), np.array_equal(nans, nans), np.array_equal(m, v), np.isreal(m), np.iscomplex(m)
np.select([u > 99], [u], 300), np.isclose(n, 3, [0, 1, 2, 3, 4]), np.clip(m, -1, 1, n, casting="unsafe", where=b)
np.polyval([1, 2, 3], n), m.real, m.imag, m.conj(), f.view(np.int32)
m.astype(int), n.astype("f2"), m.astype(bool), b.astype(np.float32), n.astype(np.uint8)
"""),
    "shapes": lines("""
c.reshape(-1, 5), c.reshape((5, -1), order="F"), c.ravel(), c.T.ravel(), c.flatten("F"), z.reshape(0, 3)
c.T, c.mT, c.transpose(1, 2, 0), c.transpose((2, 0, 1)), c.swapaxes(0, -1), np.rollaxis(c, 2, 1)
np.moveaxis(c, 0, -1), np.moveaxis(c, (0, 1), (2, 0)), np.expand_dims(m, (0, -1)), m[:, :1].squeeze(1)
np.atleast_1d(s), np.atleast_2d(v, s), np.atleast_3d(s, v, m), np.broadcast_arrays(m, m[:1], s)
np.broadcast_to(v, (2, 7)), np.flip(c), np.flip(c, (0, 2)), np.flipud(m), np.fliplr(m), np.rot90(c, 3)
host.lib.stride_tricks.sliding_window_view(m, (2, 3)), host.lib.stride_tricks.sliding_window_view(c, 2, 1)
m.diagonal(), m.diagonal(2), m.diagonal(-1), m.diagonal(9), c.diagonal(0, 2, 0), np.diag(m, 1)
np.split(v, [2, 5]), np.array_split(v, 3), np.vsplit(m, 2), np.hsplit(m, [1]), np.dsplit(c, [-2])
np.shape(c), np.ndim(c), np.size(c), np.size(c, 1), c.nbytes, c.itemsize, np.copy(m), m.flat[3:9]
"""),
    "joining": lines("""
np.concatenate([m, f]), np.concatenate((m, n[:, :2]), -1), np.concatenate([m, v], None)
np.stack([m, f, n], 1), np.stack([s, s]), np.vstack([v, w]), np.hstack([v, 1, w]), np.hstack([m, m])
np.column_stack([v, i]), np.dstack([m, f]), np.block([[m, m], [q, q]]), np.append(v, 1), np.append(m, f, 0)
np.insert(v, 2, 9), np.insert(m, -1, 0, 1), np.insert(m, 0, q[0], 0), np.delete(v, -2), np.delete(m, 1, 1)
np.insert(v, i, w), np.insert(v, [7, 1, -6], [7, 8, 9]), np.insert(m, k[0], f[:, 0], 1), np.insert(m, [1], q, 0), np.insert(v, [], 1)
np.concatenate([w, 1.5], None), np.append(w, 1.5), np.unwrap(n, period=4), np.unwrap(n, period=7), np.unwrap(u, period=8.0)
[np.pad(n, width, mode, reflect_type="odd") for width in (2, (17, 11)) for mode in ("reflect", "symmetric")]
np.pad(m, 1, "maximum", stat_length=2), np.pad(n, (1, 2), "median", stat_length=((1, 9), (3, 2)))
np.tile(v, 2), np.tile(m, (2, 1, 3)), np.tile(c, 2), np.repeat(v, 3), m.repeat(2, 0), np.resize(v, (3, 5))
np.roll(v, 2), np.roll(v, -3), np.roll(v, 16), np.roll(m, 3), np.roll(m, (1, -1), (0, 1)), np.roll(v, i[4])
np.pad(m, 1), np.pad(m, ((1, 0), (0, 2)), constant_values=7), np.pad(n, (1, 2), constant_values=(4, 5))
[np.pad(m, (2, 1), mode) for mode in ("edge", "wrap", "reflect", "symmetric", "maximum", "minimum")]
[np.pad(v, (17, 9), mode) for mode in ("wrap", "reflect", "symmetric")], np.pad(v[3:1], 1)
"""),
    "creation": lines("""
np.zeros((2, 3)), np.ones(m.shape, "i1"), np.full((2, 7), w), np.full(3, 2), np.zeros(()), np.empty(0)
np.zeros_like(n), np.ones_like(f, bool), np.full_like(n, 2.7), np.zeros_like(f, shape=3), np.empty_like(z)
np.arange(5), np.arange(9, 0, -2), np.arange(v.size), np.arange(3, 1), np.arange(2, 9, dtype="f4")
np.arange(0, 1, 0.1), np.arange(1.5, 4), np.arange(0.1, 2, 0.3, dtype="f4"), np.arange(stop=3)
np.linspace(0, 1, 7), np.linspace(-1, 2, v.size, endpoint=False, retstep=True), np.linspace(w, 3, 4, axis=1)
np.linspace(0, 9, 4, dtype=int), np.linspace(2, 3, 1), np.linspace(2, 3, 0), np.linspace(0, 1, 9, dtype="f4")
np.eye(3), np.eye(*m.shape, k=1, dtype=int), np.identity(2), np.tri(3, 4, -1), np.tril(c, 1), np.triu(b)
np.diag(v), np.diag(i, -2), np.diagflat(n, 1), np.vander(i, 3), np.indices(m.shape), np.triu(v)
np.meshgrid(v, k[:3]), np.meshgrid(v, w, i, indexing="ij", sparse=True), m[np.ix_(i, k)]
np.array([s, 2]), np.array([[v[0], 1], [0, w[1]]]), np.array([v, w], "f4"), np.array(v, ndmin=3)
"""),
    "indexing": lines("""
m[1], m[-1, 2], m[:, 1], m[1:3], m[::-1, ::2], m[3:0:-2], m[9:], m[-9:9], m[:-1, -2:], v[5:2]
c[..., 0], c[None, 1, ..., None], c[()], c[...], s[()], s[None], z[1], z[:, ::-1], c[np.int64(1)]
v[i], v[[0, -1]], v[[]], m[i], m[:, i], m[i, k], m[i[:, None], k], m[[[0], [1]], [1, 2]], v[u % 7]
c[1, i], c[1, :, i], c[:, i, k], c[k % 3, :, i], c[:, None, i, 1:], c[..., i], c[0, ..., i], c[::-1, i, None, k]
m[i[0]], m[:, i[1]], m[i[0], i[1]], v[v.argmax()], m[host.array([True, False, True, True])], v[True], v[False]
m[host.eye(4, 5) > 0], c[:, host.eye(4, 5) > 0], m[range(2), range(2)], v[host.array(-2)]
np.take(m, i), m.take(i, 1), np.take(v, i * 9, mode="wrap"), np.take(v, i * 9, mode="clip"), np.take(m, 2, 0)
np.take_along_axis(m, m.argsort(1), 1), np.take_along_axis(m, i[None], 1), np.take_along_axis(m, i, None)
np.unravel_index(k * 6, (4, 5)), np.ravel_multi_index((k, k), (4, 5)), np.unravel_index(m.argmax(), m.shape)
np.compress([True, False, True], m, 1), q[np.diag_indices_from(q)], q[np.diag_indices(3)]
"""),
    "writes": lines("""
v[1:-1] = 0; m[:, ::-2] = f[:, :3]; n[1] = 2.7; c[0, ..., None] = m[..., None]; s[...] = 4; v, m, n, c, s
v += v[::-1]; q[...] = q.T; m[1:] = m[:-1]; m[1:, 1:] *= 2; f += m; u += 200; n //= 2; v, q, m, f, u, n
row = m[1]; part = row[1:][::2]; part += 1; m[:, 1] *= 3; m, row, part
t = c.transpose(2, 0, 1); t[1, 2] = 5; flat = c.reshape(-1); flat[::7] = 0; c.T[0] -= 1; c, t, flat
old = m.copy(); total = m + 0; m[0] = 1; total[1] = 2; old, total, m
x = m[0, 0]; y = x; x += 1; m[0, 0] = 9; t = m.sum(); t2 = t; t2 *= 2; x, y, m, t > t2
x = m[0, 0, ...]; x += 1; alias = s; alias *= 2; m, s
x = m.T.reshape(-1, order="F"); x[1] = 9; y = f.flatten(); y[0] = 1; m, f
x = (m.T + 1).reshape(-1); x[0] = 9; x
x = np.asarray(m); x[0] = 1; y = np.array(f); y[0] = 1; z = n.astype("i4", copy=False); z[0] = 1; m, f, n
a, rest = np.split(v, [3]); rest[:] = 0; np.flip(m)[0] = 1; np.atleast_2d(w)[0, 1] = 2; v, m, w
np.einsum("ii->i", q)[1:] = 0; np.einsum("ij->ji", h)[0] = 1; np.ascontiguousarray(m)[0] = 1; q, h, m
d = q.diagonal(); wide = np.broadcast_to(v, (2, 7)); q += 1; v[0] = 5; d, wide
row = m[i[1]]; row[0] = 9; m[i[2]] += 1; m[i[0], k[0]] = 4; m, row
v[i] = w; m[i, k] = v; c[:, i] = 0; f[[0, 0], 1:] += 1; n[:, [-1, 0]] = [7, 8]; v, m, c, f, n
c[k % 3, :, i] = v[:, None]; x = v[i]; x[0] = 3; z[[0]] = 1; v[[]] = 1; c, v, z
np.add(m, f, out=m); np.negative(v, out=v[::-1]); np.add(n, 1, n); np.sqrt(abs(m), out=f, where=b); m, v, n, f
np.divmod(n, 3, out=(n, None)); n.sum(0, out=q[0]); np.clip(f, 0, 1, f); np.cumsum(k, out=i); n, q, f, i
np.add.at(i, k, k); np.subtract.at(n, (k, k), 1); np.maximum.at(v, k, w); np.multiply.at(u, k, 3); i, n, v, u
np.negative.at(m, 1); np.add.at(f, b, 1); np.logical_or.at(b, k, True); m, f, b
np.put(m, i, [1, 2]); np.put_along_axis(f, f.argmax(1)[:, None], 0, 1); np.fill_diagonal(q, v[:2]); m, f, q
np.putmask(m, b, z); np.fill_diagonal(q, z); np.put(v, k, z); m, q, v
np.fill_diagonal(m.T, v, wrap=True); cube = c[:2, :2, :2]; np.fill_diagonal(cube, v); m, c
m.flat[::2] = [7, 8]; f.T.flat[k] = w[:3]; q.flat = v; n.flat[1:3] = []; m, f, q, n
np.compress([1, 0, 1], v, out=w[:2]); i.partition(2, kind="introselect"); w, i[2]
np.copyto(m, f, where=b); np.putmask(n, b, [1, 2, 3]); np.place(f, b, w); np.copyto(u, 3); m, n, f, u
v.sort(); m[1].fill(2); f.flat[::6] = 0; f.view("i4")[1] &= 0x7FFFFFFF; np.nan_to_num(nans, copy=False); v, m, f, nans
out = np.zeros(v.shape); out[1:] = v[:-1]; v[0], v[1] = v[1], v[0]; m[0], m[1] = m[1], m[0]; out, v, m
"""),
    "masks": lines("""
m[m < 0] = 0; n[b] = 2.5; c[c[:, 0, 0] > 0] = q[0]; s[s > 0] = 3; m, n, c, s
m[m < 0] = -m[m < 0] * 2; f[b] += n[b]; n[b] *= 2; q[q > 0] = np.clip(q[q > 0], 0, 0.5); m, f, n, q
c[:, b] = c[:, b] - 1; m[b[:, 0], 1] *= -1; f[:, b[0]] = 7; n[b] = np.where(m[b] > 0, 1, n[b]); c, m, f, n
m[np.where(b)] = 1; f[np.nonzero(b)] += 1; v[k[w > 0]] = w[w > 0]; np.add.at(i, k[w > 0], 1); m, f, v, i
n[b].sum(), m[b].max(), n[b].min(), (m[b] > 0).any(), b[b].all(), n[b[:, 0]].sum(0), n[b].astype("i1").prod()
m[b[:, 0]].max(1).min(), np.nonzero(b)[1].sum(), v[np.flatnonzero(w > 0)].max(), n[b[:, 0]][:, 1].sum()
np.argwhere(b).sum(0), np.extract(b, n).sum(), n.compress(b[0], 1).sum(1), n[n > 99].sum()
"""),
    "extremes": lines("""
m.max(), c.min((0, 2)), c.max(-1, keepdims=True), nans.max(1), b.max(0), u.max(), np.ptp(n, 0), s.max()
m.max(0, initial=0.5), m.min(where=b, initial=9), z.max(1, initial=1), z.max(0), np.amax(n), np.amin(f, 1)
m.argmax(), c.argmin(1), nans.argmax(1), b.argmin(0), c.argmax(keepdims=True), s.argmax(), n.argmax(-1)
np.nanmax(nans, 0), np.nanmin(nans), np.nanargmax(nans, 1), np.nanargmin(nans), np.nanmax(m * np.nan, 1)
b.any(), b.all(0), n.any(1), z.any(1), z.all(1), b.all(where=n > 0), np.count_nonzero(n), np.count_nonzero(m, 0)
n.sum(), u.sum(), b.sum(0), u.sum(dtype="u1"), n.prod(1), z.sum(1), z.prod(1), n.sum(1, initial=3, where=b)
n.cumsum(), u.cumsum(), b.cumsum(1), n.cumprod(0), z.cumsum(1), np.cumulative_sum(i, include_initial=True)
np.add.reduce(n), np.maximum.accumulate(nans, 1), np.fmin.accumulate(nans), np.logical_or.accumulate(b)
np.logical_xor.reduce(b, 1), np.add.reduce(b, dtype=bool), np.multiply.reduce(n, None), np.cumulative_prod(k)
np.bitwise_or.reduce(u), np.bitwise_and.reduce(n, None), np.bitwise_xor.accumulate(u), np.gcd.reduce(u)
np.bitwise_or.at(u, k, u); np.fmax.at(nans, k, q[0]); np.negative.at(v, k); np.divide.at(m, (k, i), w); u, nans, v, m
np.subtract.reduce(n), np.subtract.accumulate(n, 1), np.divide.reduce(v, initial=2), np.subtract.reduce(z, 1, initial=1)
x = np.tile(i, 40); np.floor_divide.at(u, x, 1); np.subtract.reduce(x), np.subtract.accumulate(x), u
np.add.at(n, (k, 0), w * 3); np.logical_and.at(i, k, k); n, i
n.mean(), u.mean(), b.mean(0), z.mean(1), n.astype("f4").mean(1), n.astype("f2").mean(0), n.trace(1)
"""),
    "ordering": lines("""
np.sort(nans), np.sort(c, 0), np.sort(n, None), n.argsort(0, kind="stable"), np.argsort(b, stable=True)
np.partition(v, 3)[3], v[np.argpartition(v, -2)[-2]], np.lexsort((v, k))
np.searchsorted(long, m), long.searchsorted(long, "right"), np.searchsorted(long, nans), np.searchsorted(long, 0)
np.searchsorted(np.sort(k), n, "right"), np.searchsorted(v, m, sorter=v.argsort()), np.searchsorted(z[0], v)
np.digitize(m, long), np.digitize(n, [5, 0, -5]), np.digitize(n, [-5, 0, 5], True), np.isin(n, i), np.isin(i, n, invert=True)
np.median(v), np.median(m), np.median(n, 0), np.median(c, (0, 2), keepdims=True), np.median(nans, 1), np.median(f, 0)
[np.quantile(n, [0, 0.125, 0.375, 0.5, 0.9, 1], 0, method=x) for x in ("inverted_cdf", "averaged_inverted_cdf", "closest_observation")]
np.quantile(n, 1), np.quantile(f, [0, 1], 1), np.quantile(u, np.float32(0.5))
np.nanmedian(nans, 0), np.nanmedian(nans), [np.quantile(n, [0.3, 0.5], 1, method=x) for x in ("lower", "higher", "nearest")]
np.bincount(k, minlength=6), np.histogram(m, 6, (-1, 2)), np.histogram(n), np.histogram(f, 4), np.histogram(m, long)
np.histogram(i, [-4, 0, 3], weights=k), np.histogram(v * 0, 2), np.histogram2d(v, w, (2, 3)), np.histogram_bin_edges(v)
np.diff(m), np.diff(n, 2, 0), np.diff(b), np.diff(v, prepend=0, append=w[:2]), np.ediff1d(n, 1)
np.convolve(i, k[:3]), np.convolve([3, -1, 0, 2], k, "same"), np.correlate(i, k[:2]), np.correlate([3, -1, 0, 2], k, "same")
np.correlate([3, -1], k, "full"), np.convolve(i, k[:4], "valid"), np.convolve(b[0], b[1]), n @ n.T, b @ b.T
"""),
}

# These need the values of sizes: `jit` guards them, and `record` refuses symbolic ones.
FIXED_SIZES = lines("""
np.polyval(w, m)
[row * 2 for row in np.unstack(n)], np.repeat(v, [1, 0, 2, 1, 1, 3, 0]), np.delete(v, [1, 3]), np.delete(m, slice(0, 4, 2), 1)
np.add.reduceat(u, [0, 4, 1, 5]), np.maximum.reduceat(m, [1, 3], 1)
q[np.triu_indices_from(q, 1)]
np.cross(n[:, :3], n[0, 2:]), np.cross(n[:3], n[1:], axis=0), m[np.tril_indices_from(m)], m[:1, :1].squeeze()
""")

# Whether these reshapes copy depends on the sizes too.
LAYOUTS = lines("""
np.ascontiguousarray(f.T)[0] = 1; f
x = m.T.reshape(-1); x[0] = 9; y = m[:, 1:].ravel(); y[0] = 8; z = v[::2].ravel(); z[0] = 7; m, x, y, v
x = m[:, 0].reshape(2, 2); x[1] = 9; y = c[:, :, ::-1].reshape(-1, 5); y[0] = 8; m, c
""")

# These sum in another order than NumPy, or call a maths function.
CLOSE = {
    "statistics": lines("""
m.sum(), c.sum((0, -1), keepdims=True), f.sum(dtype="f8"), h.sum(1), m.prod(0), f.cumsum(1), m.cumprod()
m.mean(), f.mean(0), h.mean(), c.mean((1, 2)), m.mean(1, where=b), m.mean(where=b[0]), m[b].mean(), c[:, b].std(1)
m.var(), f.std(1, ddof=1), n.var(0, keepdims=True), h.std(), m.var(where=b), np.std(m, correction=1), v[:1].var(ddof=1)
np.nansum(nans, 0), np.nanprod(nans), np.nanmean(nans, 1), np.nanvar(nans), np.nanstd(nans, 1, ddof=1)
np.nancumsum(nans), np.nancumprod(nans, 1), np.nanmean(n), np.var(m, 0, mean=m.mean(0, keepdims=True))
np.average(m), np.average(m, 1, abs(q[0])), np.average(n, weights=abs(f), returned=True), np.average(c, (2, 1), abs(m.T))
np.cov(m), np.cov(v), np.cov(v, w, bias=True), np.cov(f, rowvar=False), np.corrcoef(m), np.corrcoef(v, w)
x = np.cov(v); x[...] = 2; x
np.cov(v, w, fweights=k), np.cov(v, w, aweights=abs(v)), np.bincount(k, w, 5), np.histogram(m, 5, density=True)
np.quantile(m, 0.3), np.percentile(c, [10, 50, 100], 1), np.quantile(f, 0.7, 0, keepdims=True), np.percentile(n, 35)
[np.quantile(m.ravel()[:11], np.float32([0.1, 0.35, 0.7]), method=x) for x in ("lower", "higher", "nearest", "midpoint")]
np.nanquantile(nans, 0.4, 1), np.nanpercentile(nans, [5, 95]), np.quantile(nans, 0.5, 0), np.quantile(m, 0.3, method="midpoint")
[np.nanpercentile(nans, [1, 30, 99], 1, method=x) for x in ("interpolated_inverted_cdf", "hazen", "weibull", "median_unbiased", "normal_unbiased")]
np.var(n, 0, mean=n[:1]), np.mean(h, 0, out=q[0]), np.average(m, [0, 1]), np.cov(m, f[:1, :4], rowvar=False)
np.geomspace(s, 20, 4), np.geomspace(-abs(v), -2, 5, False, axis=1), np.logspace(v, 2, 4, axis=1), np.logspace(0, s, 3, base=abs(v))
np.interp(m, long, long**2), np.interp(nans * 3, [-1, 0, 1], w[:3], -7, 7), np.interp(long, long, long), np.interp(m, v, w, period=2)
np.gradient(m), np.gradient(f, 0.5, axis=1), np.gradient(n, 2, 3, edge_order=2), np.gradient(v, long[::6], edge_order=2)
np.trapezoid(m), np.trapezoid(f, dx=0.5, axis=0), np.trapezoid(v, w), np.unwrap(m * 4), np.sinc(n / 2), np.logspace(0, s, 4)
np.convolve(v, w[:3], "same"), np.pad(m, 2, "mean"), np.pad(n, 1, "median"), np.pad(m, (2, 3), "linear_ramp", end_values=1)
[abs(x) ** p for x in (f, m, h) for p in (3, 4, 7, -2, -3, 1.5, -1.5, -0.5, 2.5)], 2.0**m, special.erf(m), special.expit(f)
"""),
    "products": lines("""
m @ q, f @ m.T, c @ q, v @ w, m @ q[0], m[:, 0] @ m, c @ c.mT, m @ c.mT, q[0] @ c.mT, z @ z.T, h @ h.T
np.dot(m, q), v.dot(v), np.dot(c, q[0]), np.dot(m, c.mT), np.dot(f, 2.0), np.inner(m, c), np.vdot(m, f), np.outer(v, m)
np.tensordot(c, m), np.tensordot(c, m, (1, 0)), np.tensordot(m, c, ([1, 0], [2, 1])), np.tensordot(v, w, 0), np.kron(m, v)
np.vecdot(m, f), np.vecdot(c, c, axis=0), host.linalg.vecdot(m, q[0]), host.linalg.matmul(m, q), host.linalg.trace(c)
host.linalg.multi_dot([m, q, q[0]]), host.linalg.matrix_power(q, 3), host.linalg.matrix_power(q, 0); q @= q; q
[host.linalg.norm(v, p) for p in (None, 1, 2, 3, 0, np.inf, -np.inf)], host.linalg.norm(c), host.linalg.norm(n, axis=1)
[host.linalg.norm(m, p) for p in ("fro", 1, -1, np.inf)], host.linalg.matrix_norm(c), host.linalg.vector_norm(c, axis=(0, 1), ord=1)
np.einsum("ij,jk", m, q), np.einsum("bij,bkj->bik", c, c), np.einsum("ij,ij->i", m, f), np.einsum("i,j->ji", v, w)
np.einsum("ii", q), np.einsum("ii->i", q), np.einsum("ji", m), np.einsum("...j->...", c), np.einsum("...ij,jk->k...", c, q)
np.einsum("ij,jk,k,li->l", m, q, q[0], m.T), np.einsum(m, [0, 1], q, [1, 2], [2, 0]), np.einsum("ij,ij", m[:1], m), np.einsum(",i", s, v)
"""),
}

# NumPy raises the same built-in error for each.
MISTAKES = lines("""
m + v
u + 300
u * -1
n ** -1
-b
b - b
host.linalg.outer(m, v)
m & m
n += 0.5; n
v += m; v
np.add(m, m, out=v)
m[4]
m[0, 0, 0]
m[..., ...]
m[0.5]
m[v]
m[[0, 9]]
m[i, k[:2]]
m[b[0]]
m[::0]
m[0] = v; m
u[0] = 300; u
m[i] = v; m
np.broadcast_to(v, (2, 7))[0] = 1; v
q.diagonal()[0] = 1; q
m[0, 0][...] = 1; m
m.reshape(3, -1)
m.reshape(-1, -1)
m.sum(2)
m.sum((0, 0))
z.max(1)
z.argmin(1)
m.max(where=b)
m.transpose(0)
m.squeeze(0)
m @ m
m @ 2
np.dot(m, v)
np.concatenate([m, v])
np.concatenate([m, m.T])
np.stack([m, q])
np.split(v, 2)
np.pad(m, -1)
np.einsum("ij,jk", m, m)
np.einsum("ij->k", m)
np.where(b, m)
np.quantile(m, 2)
np.quantile(m, 0.5, method="middle")
np.sort(m, kind="best")
np.argsort(m, kind="stable", stable=True)
np.partition(m, 1, kind="stable")
np.isin(m, v, kind="table")
np.sort(s)
np.pad(m, 1, "edge", constant_values=1)
np.std(m, ddof=1, correction=1)
np.histogram(m, weights=m.T)
np.stack([m[0], m[1]], out=n[:2])
np.clip(m, 0, 1, dtype=int)
np.zeros(-1)
m.astype(int, casting="safe")
len(s)
bool(m)
float(m)
""")
