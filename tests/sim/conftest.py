import pytest

# The harness is imported late: pytest loads this file on machines whose real driver the simulator would shadow.


@pytest.fixture(autouse=True)
def context():
    """Makes a context current on the simulated GPU. Afterwards clears faults and frees the test's memory and graphs."""
    from tests.sim.driver.allocation import allocation_table
    from tests.sim.harness import cuda, simulator

    cuda.Init(0)
    cuda.CtxPushCurrent(cuda.DevicePrimaryCtxRetain(0))
    simulator.reset_counters()
    regions, graphs = set(allocation_table.pools), set(simulator.executable_graphs)
    yield
    simulator.recover()
    for region in set(allocation_table.pools) - regions:
        cuda.MemFree(region.base)
    for graph in set(simulator.executable_graphs) - graphs:
        cuda.GraphExecDestroy(graph.handle)
    cuda.CtxPopCurrent()
    cuda.DevicePrimaryCtxRelease(0)


@pytest.fixture
def stream():
    """A non-blocking stream: it does not synchronise with the legacy stream."""
    from tests.sim.harness import cuda

    return cuda.StreamCreate(1)
