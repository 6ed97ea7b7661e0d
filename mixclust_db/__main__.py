"""`python -m mixclust_db` is the `mixclust` command."""

from mixclust_db.cli import main

if __name__ == "__main__":
    main()
