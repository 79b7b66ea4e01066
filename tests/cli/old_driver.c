/* A libcuda.so.1 that is too old, and has no card. */
__attribute__((visibility("default"))) int cuDriverGetVersion(int *version), cuInit(unsigned flags);

int cuDriverGetVersion(int *version)
{
    *version = 11040;
    return 0;
}

int cuInit(unsigned flags)
{
    enum { NO_DEVICE = 100 };
    (void)flags;
    return NO_DEVICE;
}
