"""The entry point that installed copies of an older `accelsmoke-hook` call."""

if __name__ == "__main__":
    from pytest_accelsmoke.schedulers.hook import run

    run()
