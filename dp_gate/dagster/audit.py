"""An optional asset that audits a model's training. Defining it does not load torch."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import dagster as dg

from dp_gate.dagster import names
from dp_gate.dagster.failures import step_failures
from dp_gate.dagster.imports import ImportPath
from dp_gate.dagster.resource import GateResource
from dp_gate.errors import DpGateError

if TYPE_CHECKING:
    from dp_gate.audit.results import MembershipAudit
    from dp_gate.audit.rows import Rows, RowsAre

CHECK = "claim_holds"


def audit_asset(
    *,
    model: str,
    recipe: Callable[..., object] | str,
    rows: "Rows",
    rows_are: "RowsAre",
    canaries: int = 2000,
    releases: int = 8,
    seed: int | None = None,
    gate: GateResource | None = None,
    **asset_options: Any,
) -> dg.AssetsDefinition:
    """``dp-gate audit`` as the asset ``dp_gate/<dataset>/privacy_audit/<model>``.

    Its check fails with a warning if the audit is too weak to catch a trainer with no noise, or to
    clear an earlier failure. If an attack refutes the claim, on-call is paged, and the check and
    the step fail.

    Args:
        recipe: The function that takes a grant and trains, or its name as ``module:function``.
        rows: A path, or a function that returns public or synthetic rows.
        gate: The resource that names the policy. By default, ``GateResource()``.
        asset_options: Arguments of ``dagster.asset``, such as ``automation_condition``.

    Example::

        ranker_audit = audit_asset(model="ranker", recipe=train, rows=made_up, rows_are="synthetic")
    """
    dataset = (gate or GateResource()).read_policy().model(model).datasets[0]
    key = asset_options.get("key") or names.key(dataset, "privacy_audit", model)
    asset_options.setdefault("group_name", names.identifier(dataset, "privacy"))
    import_path = ImportPath()

    def privacy_audit(context: dg.AssetExecutionContext, dp_gate: GateResource) -> Iterator[Any]:
        """Membership attacks on the model's training, measured on public or synthetic rows."""
        from dp_gate.audit import audit_membership

        import_path.restore()
        with step_failures(context):
            result = audit_membership(
                dp_gate.open(context),
                model,
                recipe=recipe,
                rows=rows,
                rows_are=rows_are,
                canaries=canaries,
                releases=releases,
                seed=seed,
                progress=lambda number, total: context.log.info(f"Run {number} of {total}"),
                context=dp_gate.describe_run(context),
            )
            metadata = _metadata(result)
            if not result.failed:
                yield dg.Output(None, metadata=metadata)
            yield dg.AssetCheckResult(
                check_name=CHECK,
                passed=result.could_fail and not (result.failed or result.standing_failure),
                severity=dg.AssetCheckSeverity["ERROR" if result.failed else "WARN"],
                description=result.summary,
                metadata=metadata,
            )
            if result.failed:
                # A retry that passed by luck would end the incident.
                raise DpGateError(result.summary)

    check = dg.AssetCheckSpec(CHECK, asset=key, description="No attack refutes the claimed ε.")
    options: dict[str, Any] = {"key": key, "check_specs": [check], "dagster_type": dg.Nothing}
    asset: dg.AssetsDefinition = dg.asset(**options | asset_options)(privacy_audit)
    return asset


def _metadata(result: "MembershipAudit") -> dict[str, Any]:
    """An uninformative attack gets no figure: its 0 would be plotted as safety."""
    metadata: dict[str, Any] = {
        "summary": result.summary,
        "ran": result.ran,
        "claimed_epsilon": result.claimed_epsilon,
        "delta": result.delta,
        "attacks": dg.MetadataValue.json(result.to_json()["attacks"]),
    }
    for access, attack in result.attacks.items():
        if attack.informative:
            metadata[f"epsilon_lower/{access}"] = attack.epsilon_lower
            metadata[f"advantage/{access}"] = attack.advantage.point
    return metadata
