import ctypes
import os

import pytest


@pytest.fixture
def library():
    return ctypes.CDLL(os.environ["LIBRARY"])
