"""The particle worlds of Lowe et al. 2017, as the package `mpe2` has them."""
