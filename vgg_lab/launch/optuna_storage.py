"""Making `hydra.sweeper.storage` work with SQLAlchemy 2."""

from typing import Any


def patch_optuna_storage() -> None:
    """Commit the schema revision of a new database, which Optuna 2 leaves to autocommit.

    SQLAlchemy 2 has no autocommit, so `create_study` raises an AssertionError. Optuna 3 fixes
    this, but hydra-optuna-sweeper 1.3 requires Optuna 2.
    """
    import optuna

    if not optuna.__version__.startswith("2."):
        return
    from alembic.migration import MigrationContext
    from optuna.storages._rdb.storage import _VersionManager

    def set_alembic_revision(manager: Any, revision: str) -> None:
        with manager.engine.begin() as connection:
            MigrationContext.configure(connection).stamp(manager._create_alembic_script(), revision)

    _VersionManager._set_alembic_revision = set_alembic_revision  # type: ignore[method-assign, assignment]
