/* Stands where ceilings.cu would, in a build without CUDA. */
#include "tools/kernel_bench/ceilings.h"

enum status measure_ceilings(double rates[N_CEILINGS], struct error *err)
{
    (void)rates;
    return fail(err, ERR_DEVICE, "this build has no CUDA back end");
}
