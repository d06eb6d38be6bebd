import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first, where a `random.py` or a `torch.py` would stand in for the real one.
    import os

    is_safe = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    if not is_safe and os.path.exists(sys.path[0]) and os.path.samefile(sys.path[0], "."):  # noqa: PTH110, PTH121
        del sys.path[0]

    from pytest_accelsmoke.cli.main import main

    sys.exit(main())
