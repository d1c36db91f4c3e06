from ctypes import c_float


def test_product(library):
    library.scale.restype = c_float
    assert library.scale(c_float(3), c_float(2)) == 6
