import ctypes

waves = ctypes.CDLL("libmaths.so").waves
scale_version = ctypes.CDLL("libscale.so").scale_version
