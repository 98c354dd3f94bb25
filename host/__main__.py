"""`python -m affidavit`."""

from affidavit.cli.main import main

if __name__ == "__main__":
    main()
