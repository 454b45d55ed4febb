import os


def is_lazy():
    return os.environ.get("PT_HPU_LAZY_MODE") not in (None, "0")
