"""Makes Triton's interpreter quick enough for whole models."""

from triton.runtime import interpreter


def quicken(set_attribute):
    """It patches the language again at each call within a kernel, which takes most of its time. Once is enough."""
    patch, patched = interpreter._patch_lang, set()

    def call(self, *arguments, **keywords):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            patch(self.fn)
        return self.rewrite()(*arguments, **keywords)

    set_attribute(interpreter.InterpretedFunction, "__call__", call)
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        """Triton 3.6 calls int() on an array of one value, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    set_attribute(interpreter, "_patch_lang_tensor", patch_with_index)
