def test_version(library):
    assert library.scale_version() >= 1
