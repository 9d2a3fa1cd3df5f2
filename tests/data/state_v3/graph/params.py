try:
    import tuning
except ImportError:
    tuning = None

DT = 30


def step(is_fast=False):
    if is_fast:
        import kernel

        return kernel.step()
    return DT
