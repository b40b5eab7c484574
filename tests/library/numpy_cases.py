"""The table of the differential test: expressions that must mean the same under `jit` and NumPy.

A line is one case. Its free names are the operands that `numpy_operands.make` describes; `a; b`
makes one function that returns both. A line may end with flags:

    # exact    Compare floats for equality, signs of zeros included.
    # finite   Not with NaN and infinities: the order of a sum, or of NumPy's steps, would show.
    # filled   Not with empty operands, of which NumPy makes an error or a stray type by accident.
    # builtin  Not with bfloat16, which NumPy does not take for a float here.
    # rough    Has no derivative, or is not the same function of nearby numbers.
    # dense    Not with strided operands.
    # raises   An error even with ordinary operands.
    # fixed    Python needs a size, so another size may compile again.
    # f, fc... Only for these kinds of dtype.
"""
# ruff: noqa: E501

CREATION = """
np.zeros((n, k), d); np.ones(n, dtype=d); np.full((n, 2), s); np.full((n, k), u); np.empty(n).shape
np.zeros_like(x); np.ones_like(x, int); np.full_like(x, 3, shape=(2, n)); np.empty_like(x).shape
np.array([s, 2]); np.array(x, ndmin=3); np.asarray([[s], [s]], np.complex128); np.copy(x)  # exact builtin
np.require(x.T, requirements="C"); np.zeros_like(np.ndarray(x.shape, x.dtype))  # exact
np.array([np.may_share_memory(x, x.T), np.may_share_memory(x, x[None])])  # exact rough
np.asanyarray(x); np.ascontiguousarray(x.T); np.asfortranarray(x); np.ascontiguousarray(s)  # exact
np.from_dlpack(x); np.fromiter([s, s], d); np.fromiter(u, d, count=0)  # exact biuc
np.asarray_chkfinite(x)  # exact builtin
np.astype(x, bool); np.astype(x, np.complex64); x.astype(d, copy=False); x.copy()  # exact
np.arange(n); np.arange(k, -3, -2); np.arange(0, n, 0.25); np.arange(0.5, k, 1.5, dtype=int)  # f
np.eye(n); np.eye(n, k, -1, d); np.identity(k, d); np.tri(n, k, 1); np.tri(k, dtype=d)
np.linspace(s, 4, k); np.linspace(u, v, n, endpoint=False, axis=1)  # finite iufc
np.linspace(0, n, k, retstep=True); np.linspace(-4, 4, 5, dtype=int)  # f
np.logspace(0, s, k); np.logspace(u, 2, 3, base=2.0, axis=-1)  # finite f
np.geomspace(abs(s) + 1, 100, k); np.geomspace(-1, -abs(u) - 2, n, endpoint=False)  # finite f
np.meshgrid(u, w); np.meshgrid(u, w, v, indexing="ij", sparse=True)  # exact
np.indices((n, k)); np.indices((n, 2), float, sparse=True)  # f
np.fromfunction(lambda p, q: p * 10 + q, (n, k)); np.ix_(i, c)  # f
np.unravel_index(i, (2, k)); np.unravel_index(i, (k, 2, 2), order="F")  # i
np.ravel_multi_index((i, i), (k, k)); np.ravel_multi_index((i, -i), (2, 3), ("clip", "wrap"), "F")  # i
np.r_[u, 1, v]; np.c_[w, x]; np.r_[0:k, s]  # exact iufc
np.mgrid[0:n, 0:1:3j]; np.ogrid[0:n, 1:k:2]; np.mgrid[0:k]  # f
np.bartlett(k); np.blackman(k); np.hamming(k); np.hanning(k); np.kaiser(k, 4.0)  # f
"""

SHAPES = """
np.shape(x); np.ndim(x); np.size(x); np.size(t, 1); x.nbytes; x.itemsize; x.size
np.reshape(x, (k, n)); x.reshape(k, n, order="F"); np.ravel(x.T); x.flatten("F")  # exact
t.reshape(-1, 2); x.reshape(-1); s.reshape(1, 1); x.ravel()  # exact
np.transpose(t, (1, 2, 0)); t.transpose(2, 0, 1); t.T; t.mT; np.matrix_transpose(t)  # exact
np.swapaxes(t, 0, 2); np.moveaxis(t, [0, 1], [-1, 0]); np.rollaxis(t, 2); np.rollaxis(t, 0, 3)  # exact
np.expand_dims(x, (0, -1)); np.squeeze(x[None], 0); np.atleast_1d(s); np.atleast_2d(u, s)  # exact
np.squeeze(t[:1])  # exact fixed
np.atleast_3d(s, u, x, t); np.broadcast_to(u, (2, n, k)); np.broadcast_arrays(u, w[:, None])  # exact
np.broadcast_shapes((n, 1), (k,))  # f
np.flip(t); np.flip(x, 1); np.fliplr(x); np.flipud(x); np.rot90(x); np.rot90(t, -1, (2, 1))  # exact
np.rot90(x, 2); np.rot90(x, 4)  # exact
np.lib.stride_tricks.sliding_window_view(x, 2, axis=1)  # exact
np.lib.stride_tricks.sliding_window_view(x, (1, 2, 2), axis=(0, 1, 1))  # exact
np.concatenate([x, y], -1); np.concatenate([x, u], None); np.concatenate(t, 1)  # exact
np.concatenate([u, i]); np.stack([x, y], -1); np.stack(t, 1); np.append(x, s)  # exact builtin
np.vstack([x, u]); np.hstack([u, s, w]); np.hstack([x, y]); np.dstack([x, y])  # exact
np.column_stack([w, x]); np.hstack(t); np.vstack(t); np.dstack(t); np.column_stack(t)  # exact
np.block([[x, w[:, None]], [u, s]]); np.block([u, v]); np.append(x, y, axis=0)  # exact
np.split(x, [1, 3], axis=1); np.array_split(u, 3); np.split(t, 2); np.vsplit(t, 2)  # exact
np.hsplit(x, [2]); np.dsplit(t, [-1]); np.hsplit(u, 1)  # exact
np.split(u, 2)  # exact raises
np.unstack(x, axis=1); x.tolist(); list(u.flat)  # exact fixed f
np.tile(u, 2); np.tile(x, (2, 1, n)); np.repeat(x, 2, axis=1); x.repeat(n)  # exact
np.repeat(x, i, axis=0); np.repeat(u[:2], [2, 0])  # exact
np.resize(x, (2, 7)); np.resize(u, n)  # exact
np.roll(x, 1); np.roll(x, -1, 1); np.roll(x, (2, -7), (0, 1)); np.roll(u, n); np.roll(x, 3, (0, 1))  # exact
np.delete(x, 0, axis=1); np.delete(u, -1)  # exact
np.delete(x, slice(1, None, 2), 1); np.delete(u, i); np.delete(u, c); np.delete(u, [])  # exact
np.insert(u, 0, s); np.insert(x, k, w, axis=1); np.insert(x, [0], u, axis=0)  # exact
np.insert(u, i, w); np.insert(u, [-1, 0, 0], s)  # exact
np.trim_zeros(u * c); np.trim_zeros(u * c, "b"); np.trim_zeros(u * c, "f"); np.trim_zeros(x * b)
np.diagonal(x); np.diagonal(t, -1, 2, 0); x.diagonal(2); np.diag(x, 1); np.diag(u, -2)  # exact
np.diagflat(x, 1); np.tril(x); np.triu(t, 1); np.tril(u, -1)  # exact
np.trace(x); np.trace(t, 1, 1, 2)
np.diag_indices(k); np.diag_indices_from(q); np.tril_indices(n, 1, k); np.triu_indices(k, 1)  # f
np.tril_indices_from(x); np.triu_indices_from(x, -1); np.mask_indices(k, np.triu, 1)  # f
x.view(np.uint8); x.view(np.uint8).view(d); x.view(); s.view(d)  # exact dense rough
x.flat[1:]; x.flat[i[:0]]; x.to_device(x.device)  # exact
"""

PADDING = """
np.pad(x, 1); np.pad(x, ((0, 2), (n, 0)), constant_values=s); np.pad(u, (1, 2), "empty")[1:-2]  # exact
np.pad(x, (2, 1), constant_values=((1, 2), (3, 4))); np.pad(t, [[1], [0], [2]])  # exact
np.pad(x, (2, 1), "edge"); np.pad(u, (12, 11), "wrap")  # exact
np.pad(x, (2, 12), "reflect"); np.pad(u, (12, 3), mode="symmetric")  # exact
np.pad(u, (13, 11), "reflect", reflect_type="odd"); np.pad(u, 12, "symmetric", reflect_type="odd")  # finite ifc
np.pad(x, (2, 4), "linear_ramp", end_values=(1, 5))  # finite iuf
np.pad(x, 2, "maximum"); np.pad(x, 1, "minimum", stat_length=2)  # biuf
np.pad(u, 2, "mean", stat_length=(1, 3)); np.pad(x, (0, 1), "median")  # finite iuf
"""

TAKING = """
np.take(x, i, axis=1); np.take(u, -1 - i); x.take([[0], [0]], 1)  # exact
np.take(u, 3 * i - 4, mode="wrap"); np.take(x, 3 * i - 4, 1, mode="clip")  # exact
np.take(u, i + 1)  # exact
np.take_along_axis(x, i[:, None], 1); np.take_along_axis(t, i[None, :, None], axis=-1)  # exact
np.compress(c, x, axis=1); x.compress(c[:2]); np.extract(b, x)  # exact
np.choose(i % 2, [w, s]); np.choose(b * 3, t, mode="clip"); np.copy(i - 1).choose(np.stack([w, w]), mode="wrap")  # exact
np.choose(i, [w, w])  # exact
np.where(b, x, u); np.where(c, s, 0); np.where(b); np.select([b, c], [x, u], 1)  # exact
np.piecewise(x, [b, ~b & c], [lambda z: z * z, 2, lambda z: z + z])  # iufc
np.nonzero(x * b); np.flatnonzero(b); np.argwhere(t); np.argwhere(s); u.nonzero()
changed(x, lambda z: np.put(z, i, u)); changed(x, lambda z: z.put([-9, 99], s, "clip"))  # exact
changed(x, lambda z: np.put_along_axis(z, i[:, None], w[:, None], 1))  # exact
changed(x, lambda z: np.putmask(z, b, u)); changed(x, lambda z: np.place(z, b, u))  # exact
changed(x, lambda z: np.copyto(z, u, where=b)); changed(x, lambda z: z.T[:1].fill(s))  # exact
changed(x, lambda z: np.fill_diagonal(z, s)); changed(q, lambda z: np.fill_diagonal(z, u[:2]))  # exact
changed(x.T, lambda z: np.fill_diagonal(z, s, wrap=True))  # exact
changed(x, lambda z: z.flat.__setitem__(slice(1, None, 2), s))  # exact
changed(x, lambda z: setattr(z, "real", 1)); changed(q, lambda z: np.einsum("ii->i", z).fill(0))  # exact
changed(x, lambda z: z.imag[:1].fill(2)); changed(x, lambda z: z.view(np.uint8)[:, :1].fill(0))  # exact c
"""

POINTWISE = """
np.clip(x, u, 2); np.clip(x, None, s); x.clip(min=1); np.clip(x, -np.inf, np.inf); x.clip()  # iuf
np.clip(x, u, 2); np.clip(b, False, c)  # finite c
np.clip(x, -1000, 1000); np.clip(x, np.nan, 1); np.clip(x, 2, 1); np.clip(x, -n, 300 * n)  # biuf
np.real(x); np.imag(x); x.real; x.imag; x.conj(); np.iscomplex(x); np.isreal(x)  # exact
np.angle(x); np.angle(u, deg=True)
np.isposinf(x); np.isneginf(x); np.fix(x)  # exact
np.nan_to_num(x); np.nan_to_num(x, nan=1, posinf=2, neginf=3)  # exact
np.round(x); np.around(x, 1); x.round(-1)  # iufc
np.sinc(x); np.sinc(0 * u)  # finite
np.i0(x); np.log(np.i0(x.astype(float) * 9))  # finite f
np.isclose(x, y, 0.5); np.isclose(x, x, equal_nan=True); np.isclose(x, 1, atol=1)
np.allclose(x, x); np.allclose(x, y); np.array_equal(x, x); np.array_equal(x, x, equal_nan=True)
np.array_equal(u, w); np.array_equal(x, u); np.array_equiv(x, x[None]); np.array_equiv(x, u)
np.iscomplexobj(x); np.isrealobj(x); np.isscalar(s); np.isscalar(x); np.iterable(x); np.iterable(s)
np.can_cast(x, np.float32); np.result_type(x, 1) == d; np.common_type(u * 1.0) == np.float64  # biuc
np.packbits(x); np.packbits(b, 0, bitorder="little")  # biu
np.unpackbits(x); np.unpackbits(x, 1, 11, "little"); np.unpackbits(x, count=-n)  # u fixed
x**2; x**3; x**0; abs(x) ** 0.5; x**1  # iuf
x**0.5; s**0.5; x**-1  # f
x**2; x**0.5; x**3  # finite c
np.add(x, 1, dtype=np.complex128); np.add(x, y, out=y.copy(), where=b); np.less(x, 1000); x > -1
np.vectorize(lambda p, q: p * q, otypes=[float])(x, u)  # f
np.apply_along_axis(lambda row: np.outer(row, row[:2]), 1, t + 0); np.apply_over_axes(np.sum, t, [0, 2])  # iufc
"""

REDUCTIONS = """
np.sum(x); np.sum(t, (0, 2), keepdims=True); x.sum(0, initial=1); np.sum(x, where=b); np.sum(s)
np.prod(x, 1); x.prod(0, where=b, initial=2); np.prod(u, dtype=np.complex128)  # finite
np.max(x); np.amax(t, (0, 1)); x.max(1, keepdims=True); np.min(x, 0); np.amin(u); np.ptp(x, 1)  # iufc
np.max(x, 0, initial=1, where=b); np.min(x, initial=s); np.max(x, axis=()); x.min(0, initial=0)
np.any(x); np.all(x, 0); x.any(1, where=b); x.all(keepdims=True); np.count_nonzero(x * b, axis=1)
np.mean(x); np.mean(t, (1, 2), keepdims=True); x.mean(0, where=b); np.mean(x, dtype=np.complex128)  # finite
np.var(x); np.var(x, 0, ddof=1); x.std(1, keepdims=True); np.std(x, correction=2, where=b)  # finite
np.var(x, 1); np.mean(x, 0); np.std(x, 1, mean=np.mean(y, 1, keepdims=True))  # f
np.argmax(x); np.argmin(x, 0); x.T.argmax(); t.argmin(-1, keepdims=True); np.argmax(s)
np.cumsum(x); np.cumsum(x, 0); t.cumsum(-1); np.cumulative_sum(x, axis=1, include_initial=True)
np.cumprod(x, 1); u.cumprod(); np.cumulative_prod(u, include_initial=True)  # finite
np.nansum(x); np.nansum(x, 0); np.nancumsum(x, 1); np.nanmean(x, 1); np.nanmean(x)  # biuf
np.nanprod(x, 1); np.nancumprod(x, 0); np.nanvar(x, 0); np.nanstd(x, 1, ddof=1, keepdims=True)  # biuf
np.nanmax(x); np.nanmin(x, 0); np.nanmax(t, (0, 2), keepdims=True); np.nanmin(x, 1, initial=1)
np.nanargmax(x); np.nanargmin(x, 1)
np.average(x); np.average(x, 1, abs(u) + 1, returned=True); np.average(x, 0, returned=True)  # finite iufc
np.average(x, weights=b)  # finite
np.cov(x); np.cov(u, v, bias=True); np.cov(x, rowvar=False, ddof=0)  # finite fixed
np.cov(x, y, fweights=c + 1, aweights=c + 0.5); np.cov(u); np.cov(u, v[None], rowvar=False)  # finite
np.corrcoef(u, v); np.corrcoef(u)  # finite fc
np.median(x); np.median(x, 1); np.median(t, (0, 2), keepdims=True)  # biuf builtin
np.nanmedian(x); np.nanmedian(x, 0, keepdims=True)  # iuf builtin
np.quantile(x, 0.3); np.quantile(x, [0, 0.5, 1], 1); np.percentile(t, [[10], [75]], (0, 1), keepdims=True)  # if builtin
np.nanquantile(x, 0.3, 0); np.nanpercentile(x, [20, 50], axis=1); np.percentile(u, 50)  # if filled builtin
[np.quantile(u, [0, 0.1, 0.4, 0.5, 0.7, 1], method=m) for m in METHODS[:7]]  # finite if
[np.quantile(u, [0, 0.1, 0.4, 0.5, 0.7, 1], method=m) for m in METHODS[7:]]  # finite if
np.quantile(x, [0, 0.3, 1], 1, method="inverted_cdf", weights=c + 1)  # if
np.add.reduce(x); np.multiply.reduce(u, initial=2); np.logical_or.reduce(t, (0, 1)); np.maximum.reduce(t)  # finite
np.subtract.reduce(x, 1); np.divide.reduce(u, initial=2, where=c); np.hypot.reduce(x, None)  # f
np.logaddexp.reduce(x, 1); np.logaddexp2.reduce(x, None, initial=1); np.logaddexp.accumulate(x)  # f
np.bitwise_xor.reduce(x); np.bitwise_and.reduce(x, 1); np.gcd.reduce(x); np.bitwise_or.accumulate(u)  # iu
np.maximum.accumulate(x, 1); np.minimum.accumulate(u); np.fmax.accumulate(u); np.logical_and.accumulate(x)
np.subtract.accumulate(x); np.subtract.outer(u, x); np.less.outer(w, u)  # iufc
np.add.reduceat(x, i, axis=1); np.maximum.reduceat(u, i)
changed(u, lambda z: np.add.at(z, i, w)); changed(x, lambda z: np.maximum.at(z, (slice(None), i), s))
changed(u, lambda z: np.subtract.at(z, i, 1)); changed(u, lambda z: np.negative.at(z, i))  # iufc
changed(u, lambda z: np.divide.at(z, i, 2)); changed(u, lambda z: np.multiply.at(z, slice(2), 2))  # if
"""

SORTING = """
np.sort(x); np.sort(x, 0); np.sort(t, None); changed(x, lambda z: z.sort())  # builtin
np.argsort(x, kind="stable"); x.argsort(0, stable=True); np.sort_complex(u)  # builtin
np.lexsort((u, c)); np.lexsort(b); np.lexsort([x, b], axis=0)  # builtin
np.partition(x, 1)[:, 1]; np.take(u, np.argpartition(u, -1)[-1:])  # builtin
np.searchsorted(np.sort(u), x); np.searchsorted(np.sort(u), u, "right"); np.sort(w).searchsorted(s)  # builtin
np.searchsorted(u, v, sorter=np.argsort(u)); np.searchsorted(np.sort(u), 0.5)  # builtin
np.digitize(x, [-1, 0, 2]); np.digitize(x, [2, 1, 0], right=True)  # biuf
np.unique(x); np.unique(x, True, True, True)  # biuf
np.unique(x, equal_nan=False); np.sort(np.unique_values(u))  # finite
np.unique(b, axis=0, return_inverse=True, return_counts=True); np.unique(x.real > 0, True, axis=1)
np.unique_all(x); np.unique_counts(u); np.unique_inverse(x)  # finite
np.isin(x, u); np.isin(x, [1, 2], invert=True); np.isin(s, x)
np.union1d(u, w); np.intersect1d(x, u, return_indices=True)  # biuf builtin
np.setdiff1d(x, u); np.setxor1d(u, w); np.setdiff1d(u, u[:1], assume_unique=True)  # finite
np.bincount(i); np.bincount(i, w, minlength=3)  # if filled
np.histogram(x, 4); np.histogram(u, [-2, 0, 1, 3], weights=v)  # finite if builtin
np.histogram(x, 8, (-2, 2)); np.histogram(x, 2, (0, 4), density=True); np.histogram_bin_edges(x, 2, (0, 1))  # if builtin
[np.histogram_bin_edges(x, rule) for rule in ("auto", "fd", "sqrt", "sturges")]  # finite if builtin
[np.histogram_bin_edges(x, rule) for rule in ("rice", "scott", "doane")]  # finite if builtin
np.histogram2d(u, v, 2); np.histogramdd([u, v], (2, [-9, 0, 9]), weights=c, density=True)  # finite if builtin
"""

PRODUCTS = """
np.matmul(x, q); t @ u; w @ t; u @ v; np.matvec(t, u); np.vecmat(w, t); np.vecdot(x, u)  # finite
np.dot(x, q); np.dot(u, v); x.dot(s); np.dot(x, t.mT); np.vdot(x, y); np.inner(x, t)  # finite
np.outer(x, u); np.kron(x, u); np.kron(u, w); np.vecdot(x, y, axis=0, keepdims=True)  # finite
np.tensordot(t, x); np.tensordot(t, y, ([2, 1], [1, 0])); np.tensordot(u, w, 0)  # finite
np.cross(x[:, :3], u[:3]); np.cross(q[:3], q[-3:], axis=0)  # finite fixed ifc
np.einsum("ij,kj", x, y); np.einsum("ij,ij->i", x, y); np.einsum("...j,j", t, u); np.einsum("ji", x)  # finite builtin
np.einsum("ii", q); np.einsum("ii->i", q); np.einsum("bij->", t); np.einsum("i,j->ji", u, w)  # finite builtin
np.einsum("i,ij,jk,k", w, x, q, u); np.einsum("bij,bkj->kbi", t, t); np.einsum(x, [0, 1], u, [1], [0])  # finite builtin
np.einsum("bij,ij,jj,->b", t, x[:1], q, s); np.einsum("...i,...i->...", t, x)  # finite fixed builtin
np.diff(x); np.diff(x, 2, 0); np.diff(u, prepend=s, append=v); np.diff(u, 0)
np.ediff1d(x); np.ediff1d(u, to_end=v, to_begin=s)  # iufc
np.gradient(x); np.gradient(u, 0.5); np.gradient(u, np.cumsum(c + 1))  # iufc finite
np.gradient(x, 2, axis=1, edge_order=2); np.gradient(u, np.cumsum(c + 1), edge_order=2)  # iufc finite
np.trapezoid(x); np.trapezoid(x, w, axis=0); np.trapezoid(x, y); np.trapezoid(u, dx=0.5)  # iufc finite
np.unwrap(x * 3); np.unwrap(x, axis=0, period=4); np.unwrap(u, 1, period=3)  # if builtin
np.convolve(u, w); np.convolve(w, u, "same"); np.convolve(u, [1, 2], "valid")  # biuf builtin
np.correlate(u, w); np.correlate(u, w, "full"); np.correlate(w[:2], u, "same")  # finite
np.interp(x, np.cumsum(c + 0.5) - 2, u); np.interp(s, [0, 1, 2], [1, 1j, 3], left=5, right=6)  # if
np.interp(x, np.arange(k) * 2, u, period=19)  # finite if
np.polyval(u, x); np.polyval([1, 0, 2], s); np.polyadd(u, w); np.polysub(u, w)  # finite iufc
np.polymul(u * c, w); np.polyder(u); np.polyder(u, 2); np.polyint(u); np.polyint(u, 2, [1, 2])  # finite iufc
np.polydiv(u, [2, 1]); np.vander(u); np.vander(u, 3, increasing=True)  # finite iufc
np.poly(np.r_[u, 1])  # finite if
np.polyfit(np.arange(k + 4), np.r_[u, np.ones(4)], 2, w=np.arange(k + 4) + 1, cov=True)  # finite f
"""

TABLE = [CREATION, SHAPES, PADDING, TAKING, POINTWISE, REDUCTIONS, SORTING, PRODUCTS]
