def flux(kappa):
    return 2 * kappa
