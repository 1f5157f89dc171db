"""A `View` as ONNX operators, from an image of any size to the net's input."""

import onnx

from cambium.data.view import MAX_ASPECT, View
from cambium.errors import UnsuitableError

# Pillow's filters: widened when shrinking, and renormalised at the border.
RESIZE = {
    "nearest": 'mode = "nearest", nearest_mode = "round_prefer_ceil"',
    "bilinear": 'mode = "linear", antialias = 1, exclude_outside = 1',
    "bicubic": 'mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1',
}


def view_graph(view: View) -> onnx.GraphProto:
    """Build the graph from `image`, uint8 (H, W, 3), to `pixels`, float (1, C, size, size)."""
    if view.interpolation not in RESIZE:
        raise UnsuitableError(f"ONNX has no {view.interpolation} resizing.")
    channels, border, size = view.channels, view.border, view.size
    mean, std = (", ".join(f"{255 * x:.6f}" for x in v[:channels]) for v in (view.mean, view.std))
    # Pillow's ITU-R 601 luma.
    colour = """
        luma = Constant<value = float[1, 3, 1, 1] {0.299, 0.587, 0.114}>()
        weighted = Mul(cropped, luma)
        exact = ReduceSum(weighted, one)
        toned = Round(exact)"""
    if view.squash:
        framing = "kept = Identity(whole)  target = Identity(resized_square)"
    else:
        framing = f"""
            sides = Shape<start = 2>(whole)
            short = ReduceMin(sides)
            aspect = Constant<value_int = {MAX_ASPECT}>()
            longest = Mul(short, aspect)
            kept_sides = Min(sides, longest)
            {_middle("whole", "kept_sides", "kept")}
            stretched = Mul(kept_sides, resized_square)
            target = Div(stretched, short)"""
    graph = onnx.parser.parse_graph(f"""
        view (uint8[height, width, 3] image) => (float[1, {channels}, {size}, {size}] pixels)
        <
            int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] planes = {{1, 3}},
            int64[2] side_axes = {{2, 3}},
            int64[2] resized_square = {{{view.resize}, {view.resize}}},
            int64[2] square = {{{view.inside}, {view.inside}}},
            int64[8] border = {{0, 0, {border}, {border}, 0, 0, {border}, {border}}},
            float black = {{0.0}}, float white = {{255.0}}, float half = {{0.5}},
            float[1, {channels}, 1, 1] mean = {{{mean}}}, float[1, {channels}, 1, 1] std = {{{std}}}
        >
        {{
            channels = Transpose<perm = [2, 0, 1]>(image)
            whole = Unsqueeze(channels, zero)
            {framing}
            values = Cast<to = 1>(kept)
            rows = Shape<start = 2, end = 3>(kept)
            columns = Gather(target, one)
            narrowed_shape = Concat<axis = 0>(planes, rows, columns)
            resized_shape = Concat<axis = 0>(planes, target)
            {_resize("values", "narrowed", view)}
            {_resize("narrowed", "resized", view)}
            {_middle("resized", "square", "cropped")}
            {colour if view.grey else "toned = Identity(cropped)"}
            framed = Pad(toned, border)
            centred = Sub(framed, mean)
            pixels = Div(centred, std)
        }}""")
    return onnx.compose.add_prefix_graph(graph, "view/", rename_inputs=False, rename_outputs=False)


def _resize(source: str, result: str, view: View) -> str:
    """Pillow resizes the width and then the height, and rounds to bytes after each."""
    return f"""
        {result}_exact = Resize<{RESIZE[view.interpolation]}>({source}, , , {result}_shape)
        {result}_raised = Add({result}_exact, half)
        {result}_rounded = Floor({result}_raised)
        {result} = Clip({result}_rounded, black, white)"""


def _middle(source: str, sides: str, result: str) -> str:
    """Add the nodes that crop the centre. ONNX rounds a half to even, as Python does."""
    return f"""
        {result}_from = Shape<start = 2>({source})
        {result}_spare = Sub({result}_from, {sides})
        {result}_float = Cast<to = 1>({result}_spare)
        {result}_half = Mul({result}_float, half)
        {result}_margin = Round({result}_half)
        {result}_start = Cast<to = 7>({result}_margin)
        {result}_end = Add({result}_start, {sides})
        {result} = Slice({source}, {result}_start, {result}_end, side_axes)"""
