"""The load's three kernels as PTX, which the driver compiles for whatever card it has.

All matrices are square, row-major FP32, with a side `n` that is a multiple of TILE. A *pattern*
is a PERIOD x PERIOD table that repeats across a matrix.

    spread(pattern, out, n)           fills `out` with the pattern; a block per row
    multiply(a, b, c, n)              c = transpose(a) @ b; a block per TILE x TILE of c
    compare(pattern, c, n, counter)   counts the rows of c that equal the pattern, and wipes c
"""

from collections.abc import Iterator

THREADS = 256
TILE = 128
PERIOD = 31  # odd, so that a fault in any one address bit lands on another value

_DEPTH = 8  # rows of a and of b that a block stages in shared memory at a time
_STAGE = _DEPTH * TILE * 4
_HALF = TILE // 2


def ptx() -> str:
    header = ".version 6.0\n.target sm_50\n.address_size 64"
    return "\n".join([header, _spread(), _multiply(), _compare()])


def _along_a_row(action: str) -> str:
    """Runs `action` on this thread's elements: %at is the address, %want the pattern's value."""
    return f"""
    .reg .u32 %n, %row, %column, %index;
    .reg .u64 %pattern, %matrix, %at;
    .reg .f32 %want;
    .reg .pred %more;
    ld.param.u64 %pattern, [pattern];
    ld.param.u64 %matrix, [matrix];
    ld.param.u32 %n, [n];
    mov.u32 %row, %ctaid.x;
    mov.u32 %column, %tid.x;
    rem.u32 %index, %row, {PERIOD};
    mad.wide.u32 %pattern, %index, {PERIOD * 4}, %pattern;
    shl.b32 %index, %n, 2;
    mad.wide.u32 %matrix, %row, %index, %matrix;
NEXT:
    setp.lt.u32 %more, %column, %n;
    @!%more bra DONE;
    rem.u32 %index, %column, {PERIOD};
    mad.wide.u32 %at, %index, 4, %pattern;
    ld.global.f32 %want, [%at];
    mad.wide.u32 %at, %column, 4, %matrix;
    {action}
    add.u32 %column, %column, {THREADS};
    bra NEXT;
DONE:"""


def _spread() -> str:
    return f"""
.visible .entry spread(.param .u64 pattern, .param .u64 matrix, .param .u32 n) {{
    {_along_a_row("st.global.f32 [%at], %want;")}
    ret;
}}"""


def _compare() -> str:
    # Counting what is right, and leaving NaN behind, means that no skipped kernel can pass.
    check = """ld.global.f32 %seen, [%at];
    setp.eq.and.f32 %right, %seen, %want, %right;
    st.global.f32 [%at], 0f7FFFFFFF;"""
    return f"""
.visible .entry compare(
    .param .u64 pattern, .param .u64 matrix, .param .u32 n, .param .u64 counter
) {{
    .reg .f32 %seen;
    .reg .pred %right;
    setp.eq.u32 %right, 0, 0;
    {_along_a_row(check)}
    bar.red.and.pred %right, 0, %right;
    mov.u32 %index, %tid.x;
    setp.eq.and.u32 %right, %index, 0, %right;
    ld.param.u64 %at, [counter];
    @%right red.global.add.u64 [%at], 1;
    ret;
}}"""


def _multiply() -> str:
    """Each thread keeps 8 x 8 sums in registers, and fetches the next stage while it adds."""
    newline = "\n    "
    return f"""
.visible .entry multiply(.param .u64 a, .param .u64 b, .param .u64 c, .param .u32 n)
.maxntid {THREADS} .minnctapersm 2 {{
    .shared .align 16 .b8 stages[{4 * _STAGE}];  // a and b, twice over
    .reg .f32 %sum<64>, %x<8>, %y<8>, %next<8>;
    .reg .u32 %n, %pitch, %left, %thread, %top, %side, %down, %across, %i, %j;
    .reg .u32 %base, %stage, %put, %geta, %getb;
    .reg .u64 %a, %b, %c, %at;
    .reg .pred %more;
    ld.param.u64 %a, [a];
    ld.param.u64 %b, [b];
    ld.param.u64 %c, [c];
    ld.param.u32 %n, [n];
    shl.b32 %pitch, %n, 2;
    mov.u32 %thread, %tid.x;
    mov.u32 %top, %ctaid.y;
    mov.u32 %side, %ctaid.x;
    mul.lo.u32 %top, %top, {TILE};
    mul.lo.u32 %side, %side, {TILE};

    // This thread fetches four values of each matrix, from row i and column j of the stage...
    shr.u32 %i, %thread, 5;
    and.b32 %j, %thread, 31;
    mad.wide.u32 %a, %i, %pitch, %a;
    mad.wide.u32 %b, %i, %pitch, %b;
    mad.wide.u32 %a, %top, 4, %a;
    mad.wide.u32 %b, %side, 4, %b;
    mad.wide.u32 %a, %j, 16, %a;
    mad.wide.u32 %b, %j, 16, %b;

    // ...and owns the 4 x 4 square at (down, across) in each quarter of the tile.
    shr.u32 %down, %thread, 4;
    and.b32 %across, %thread, 15;

    {newline.join(f"mov.f32 %sum{i}, 0f00000000;" for i in range(64))}
    ld.global.nc.v4.f32 {_four("next", 0)}, [%a];
    ld.global.nc.v4.f32 {_four("next", 4)}, [%b];
    mov.u32 %left, %n;
    mov.u32 %stage, 0;
STAGE:
    mov.u32 %base, stages;
    add.u32 %base, %base, %stage;
    mad.lo.u32 %put, %thread, 16, %base;
    mad.lo.u32 %geta, %down, 16, %base;
    mad.lo.u32 %getb, %across, 16, %base;
    st.shared.v4.f32 [%put], {_four("next", 0)};
    st.shared.v4.f32 [%put+{_STAGE}], {_four("next", 4)};
    bar.sync 0;
    sub.u32 %left, %left, {_DEPTH};
    setp.ne.u32 %more, %left, 0;
    mad.wide.u32 %a, %pitch, {_DEPTH}, %a;
    mad.wide.u32 %b, %pitch, {_DEPTH}, %b;
    @%more ld.global.nc.v4.f32 {_four("next", 0)}, [%a];
    @%more ld.global.nc.v4.f32 {_four("next", 4)}, [%b];
    {newline.join(_add_a_stage())}
    xor.b32 %stage, %stage, {2 * _STAGE};
    @%more bra STAGE;

    mad.lo.u32 %i, %down, 4, %top;
    mad.lo.u32 %j, %across, 4, %side;
    mad.wide.u32 %c, %i, %pitch, %c;
    mad.wide.u32 %c, %j, 4, %c;
    {newline.join(_store_the_sums())}
    ret;
}}"""


def _add_a_stage() -> Iterator[str]:
    for row in range(_DEPTH):
        for half in (0, 1):
            offset = (row * TILE + half * _HALF) * 4
            yield f"ld.shared.v4.f32 {_four('x', 4 * half)}, [%geta+{offset}];"
            yield f"ld.shared.v4.f32 {_four('y', 4 * half)}, [%getb+{_STAGE + offset}];"
        for i in range(64):
            yield f"fma.rn.f32 %sum{i}, %x{i // 8}, %y{i % 8}, %sum{i};"


def _store_the_sums() -> Iterator[str]:
    for i in range(8):
        yield f"mad.wide.u32 %at, %pitch, {i // 4 * _HALF + i % 4}, %c;"
        yield f"st.global.v4.f32 [%at], {_four('sum', 8 * i)};"
        yield f"st.global.v4.f32 [%at+{_HALF * 4}], {_four('sum', 8 * i + 4)};"


def _four(register: str, first: int) -> str:
    return "{" + ", ".join(f"%{register}{first + i}" for i in range(4)) + "}"
