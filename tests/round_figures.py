"""sm_90's coefficients from published and round figures alone, which no fit to timings moves."""

from gpuconv.planner.cost import coefficients_of

ROUND_SM_90 = coefficients_of("sm_100")._replace(wgmma_cycle=1.08)
