"""Do the lasso's inner loops use vector instructions? Counts them in the x86-64 assembly."""

import re
from collections import Counter

import numba
import numpy as np
from scipy.sparse import csc_array

from ohdsi_lite.stats import lasso
from ohdsi_lite.stats.lasso import curvature, passes

KERNELS = (passes._predict, passes._compare, passes._accumulate)
KERNELS += (curvature._add_products, curvature.descend)
ARITHMETIC = re.compile(
    r"^\s*v?(?:add|sub|mul|div|fn?m(?:add|sub)\d+)([ps])[sd]\s.*%([xyz])mm", re.M
)
BITS = {"x": 128, "y": 256, "z": 512}


def count_instructions(_):
    rng = np.random.default_rng(1)
    x = rng.random((200, 5)) < 0.3
    for kernel in KERNELS:  # numba shows no assembly of code from its cache
        kernel._cache.disable()
        kernel._reset_overloads()
    passes._evaluate._cache.disable()
    passes._evaluate._reset_overloads()
    lasso.cross_validate(
        lasso.DesignMatrix(csc_array(x, dtype=np.float32)),
        x[:, 0] | (rng.random(200) < 0.3),
        family="logistic",
        seed=1,
    )
    print("| Kernel | Arithmetic instructions |\n|---|---|")
    for kernel in KERNELS:
        in_lanes = [s for s in kernel.signatures if any(map(_is_single, s))]
        assembly = kernel.inspect_asm(in_lanes[0]).split(".Lfunc_end0")[0]
        kinds = Counter(
            f"{BITS[register]}-bit" if packed == "p" else "scalar"
            for packed, register in ARITHMETIC.findall(assembly)
        )
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        print(f"| `{kernel.__name__}` | {counts} |")


def _is_single(argument):
    return getattr(argument, "dtype", None) == numba.float32
