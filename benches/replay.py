"""x"""
def replay(*a): return []
