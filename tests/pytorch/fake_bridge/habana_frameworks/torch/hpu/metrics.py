from types import SimpleNamespace

compiling, compiled = [], []  # a graph counts once the thread that compiles it has been waited for


def metric_global(name):
    def stats():
        return [("TotalNumber", len(compiled)), ("TotalTime", 900 * len(compiled)), ("AvgTime", 900)]

    return SimpleNamespace(stats=stats) if name == "graph_compilation" else None
