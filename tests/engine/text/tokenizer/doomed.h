/* Counts allocations, and fails the one with the doomed number. The linker's --wrap sends them here. */
#pragma once

extern int n_allocations, doomed_allocation;
