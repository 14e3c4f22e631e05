// Calls that CuPy must find before it starts, and that the model leaves out. Each fails.
#include "model.h"

#define UNMODELLED(name) \
	API result name(void) { return NOT_SUPPORTED; }

UNMODELLED(cuFuncGetAttribute)
UNMODELLED(cuFuncSetAttribute)
UNMODELLED(cuLaunchCooperativeKernel)
UNMODELLED(cuLinkAddData_v2)
UNMODELLED(cuLinkAddFile_v2)
UNMODELLED(cuLinkComplete)
UNMODELLED(cuLinkCreate_v2)
UNMODELLED(cuLinkDestroy)
UNMODELLED(cuModuleGetGlobal_v2)
UNMODELLED(cuModuleLoad)
UNMODELLED(cuModuleUnload)
UNMODELLED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
UNMODELLED(cuOccupancyMaxPotentialBlockSize)
