// The inline assembly of thread block clusters: one instruction a function, named for it.
#pragma once

#include "ptx.cuh"

namespace ptx {

// A place in the shared memory of any block of the cluster.
using ClusterAddress = unsigned;

__device__ inline int cluster_ctarank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in the block of this rank.
__device__ inline ClusterAddress mapa(SharedAddress address, int rank) {
  ClusterAddress mapped;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Whoever waits next sees this thread's earlier loads and stores done.
__device__ inline void barrier_cluster_arrive() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
}

// This one orders none of them.
__device__ inline void barrier_cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Until every thread of the cluster has arrived.
__device__ inline void barrier_cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

__device__ inline void ld_shared_cluster(float (&run)[1], ClusterAddress source) {
  asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(run[0]) : "r"(source) : "memory");
}

__device__ inline void ld_shared_cluster(float (&run)[4], ClusterAddress source) {
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(run[0]), "=f"(run[1]), "=f"(run[2]), "=f"(run[3])
               : "r"(source)
               : "memory");
}

}  // namespace ptx
