"""What a run writes, and how it survives faults."""

from treadle.recipe.values import Count, ExportDtype, Name, Section


class OutputSettings(Section):
    dir: Name = "runs/default"
    """The run folder."""
    save_every: Count | None = 500
    """Steps between checkpoints. There is always one at the last step."""
    keep: Count | None = 2
    """How many checkpoints stay; null keeps all."""
    dtype: ExportDtype = "auto"
    """The export's dtype. `auto` is the source model's, and fp32 for an adapter."""
    export_every_save: bool = False
    """Also export each checkpoint, to `exports/step-N`."""


class RecoverySettings(Section):
    pass
