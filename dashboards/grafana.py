"""The package's dashboards as JSON for Grafana's built-in PostgreSQL data source."""

from __future__ import annotations

import json
from typing import Any, NamedTuple
from urllib.parse import quote

from grafana_foundation_sdk.builders import (
    bargauge,
    stat,
    statetimeline,
    table,
    timeseries,
    trend,
)
from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard as grafana
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model

from noetic_otel._dashboards import BOARDS
from noetic_otel._dashboards.model import (
    AnyPanel,
    Column,
    Graph,
    Moments,
    Number,
    Ranking,
    Table,
    Timeline,
    Variable,
)
from noetic_otel._dashboards.selection import WHOLE_NUMBER

POSTGRES = "grafana-postgresql-datasource"
INDEX = common.DataSourceRef(type_val=POSTGRES, uid="${index}")
TAG = "noetic-otel"
EVERY = "'(all)'"
"""What Grafana puts for a filter that is at all of its values."""

_PLAIN = "^[A-Za-z0-9 _.,:/=@-]*$"
_IN_HEX = "^hex~((?:[0-9a-f][0-9a-f])+)$"

_UNITS = {
    "text": "string",
    "path": "string",
    "state": "string",
    "count": "locale",
    "number": "none",
    "seconds": "s",
    "usd": "currencyUSD",
    "bytes": "bytes",
    "share": "percentunit",
    "time": "dateTimeAsIso",
}
_STATES = {
    "completed": "green",
    "replayed": "super-light-blue",
    "replayed failure": "super-light-red",
    "rerun": "yellow",
    "skipped": "text",
    "running": "blue",
    "paused": "purple",
    "waiting": "super-light-purple",
    "cancelled": "text",
    "interrupted": "orange",
    "parked": "orange",
    "failed": "red",
    "worse": "red",
    "better": "green",
}
_STATE_COLOURS = model.ValueMap(
    {state: model.ValueMappingResult(color=colour) for state, colour in _STATES.items()}
)


class Macros:
    """The reader's choices, as Grafana fills them in.

    Its ``sqlstring`` format quotes a value safely, but also turns ``"`` into ``\\"``, which to
    PostgreSQL is another text. A menu's value may be in hex, for the reason in ``_offered``.
    """

    def within(self, column: str) -> str:
        return f"$__timeFilter({column})"

    def interval(self) -> str:
        return "$__interval_ms"

    def text(self, variable: str) -> str:
        return _decoded(_quoted(variable))

    def number(self, variable: str) -> str:
        return f"CAST(substring({_quoted(variable)} FROM '{WHOLE_NUMBER}') AS BIGINT)"

    def among(self, variable: str, expression: str) -> str:
        chosen = f"SELECT {_decoded('chosen')} FROM unnest({_array(variable)}) chosen"
        return f"{expression} = ANY (ARRAY({chosen}))"

    def if_narrowed(self, variable: str, condition: str) -> str:
        return f"({EVERY} = ANY ({_array(variable)}) OR {condition})"


def _offered(sql: str) -> str:
    """Grafana decodes a link's escapes, so a value with ``&``, ``+`` or the like goes in hex."""
    if "__value" in sql:
        return sql
    in_hex = "'hex~' || encode(convert_to(it, 'UTF8'), 'hex')"
    value = f"CASE WHEN it ~ '{_PLAIN}' THEN it ELSE {in_hex} END"
    return f"SELECT it AS __text, {value} AS __value FROM ({sql}) offered (it)"


def _decoded(value: str) -> str:
    from_hex = f"convert_from(decode(substring({value} FROM '{_IN_HEX}'), 'hex'), 'UTF8')"
    return f"""COALESCE({from_hex}, replace({value}, '\\"', '"'))"""


def _quoted(variable: str) -> str:
    return f"${{{variable}:sqlstring}}"


def _array(variable: str) -> str:
    """Unlike ``IN ()``, this is valid while nothing is chosen."""
    return f"CAST(ARRAY[{_quoted(variable)}] AS TEXT[])"


def render(name: str) -> dict[str, Any]:
    board = BOARDS[name](Macros())
    others = grafana.DashboardLink("noetic-otel").type(model.DashboardLinkType.DASHBOARDS)
    page = (
        grafana.Dashboard(board.title)
        .uid(_uid(name))
        .description(board.question)
        .tags([TAG])
        .time("now-24h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.tags([TAG]).keep_time(True).include_vars(True))
        .with_variable(grafana.DatasourceVariable("index").label("Index").type(POSTGRES))
    )
    hidden = model.VariableHide.HIDE_VARIABLE
    for variable in board.variables:
        page.with_variable(_variable(variable))
    page.with_variable(grafana.DatasourceVariable("tempo").type("tempo").hide(hidden))
    page.with_variable(_text_box("jaeger", "http://localhost:16686").hide(hidden))

    titles = [panel.title for panels in board.sections.values() for panel in panels]
    for row_id, (heading, panels) in enumerate(board.sections.items(), len(titles) + 1):
        page.with_row(grafana.Row(heading).id(row_id))
        for panel in panels:
            built = _panel(panel).id(titles.index(panel.title) + 1).title(panel.title)
            built.description(f"{panel.means}\n\n**What to do:** {panel.action}")
            if runs := getattr(panel, "runs", None):
                link = grafana.DashboardLink(runs).type(model.DashboardLinkType.LINK)
                url = f"/d/{_uid(name)}?viewPanel={titles.index(runs) + 1}"
                built.links([link.url(url + "&${__url_time_range}&${__all_variables}")])
            page.with_panel(built.datasource(INDEX).with_target(_query(panel)).span(panel.width))
    return json.loads(JSONEncoder().encode(page.build()))


def _uid(name: str) -> str:
    return f"noetic-{name}"


class _Built(NamedTuple):
    """JSON that the SDK has no builder for."""

    fields: dict[str, Any]

    def build(self) -> dict[str, Any]:
        return self.fields


def _query(panel: AnyPanel) -> _Built:
    sql = panel.sql
    if isinstance(panel, Timeline):
        # Grafana keeps milliseconds, and a bar that ended as it began would never end.
        ends = "greatest(timeend, floor(time) + 1) AS timeend"
        sql = f"SELECT lane, time, {ends}, state FROM ({sql}) bars"
    shape = "time_series" if isinstance(panel, Graph) else "table"
    return _Built({"refId": "A", "editorMode": "code", "format": shape, "rawSql": sql})


def _variable(variable: Variable) -> Any:
    if variable.kind == "text":
        return _text_box(variable.name).label(variable.title)
    built = (
        grafana.QueryVariable(variable.name)
        .label(variable.title)
        .datasource(INDEX)
        .query(_offered(variable.sql))
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    )
    if variable.kind == "filter":
        built.multi(True).include_all(True).all_value(EVERY)
        built.current(model.VariableOption(text="All", value="$__all"))
    return built


def _text_box(name: str, default: str = "") -> Any:
    current = model.VariableOption(text=default, value=default)
    return grafana.TextBoxVariable(name).default_value(default).current(current)


def _panel(panel: AnyPanel) -> Any:
    match panel:
        case Number():
            steps = [model.Threshold(value=None, color="text")]
            if panel.warn_at is not None:
                steps.append(model.Threshold(value=panel.warn_at, color="orange"))
            return (
                stat.Panel()
                .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
                .thresholds(
                    grafana.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)
                )
                .graph_mode(common.BigValueGraphMode.NONE)
                .unit(_UNITS[panel.unit])
                .no_value(panel.empty)
                .height(4)
            )
        case Ranking():
            blue = grafana.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue")
            return (
                bargauge.Panel()
                .reduce_options(options.ReduceDataOptions().values(True).calcs([]))
                .orientation(common.VizOrientation.HORIZONTAL)
                .display_mode(common.BarGaugeDisplayMode.BASIC)
                .color_scheme(blue)
                # Grafana leaves a lone bar unnamed unless it has a display name.
                .display_name("${__data.fields.name}")
                # Or else version 1.1 would be named $1.10.
                .override_by_name("name", [model.DynamicConfigValue("unit", "string")])
                .min(0)
                .unit(_UNITS[panel.unit])
                .no_value("None")
                .height(8)
            )
        case Graph():
            built = _lines(timeseries.Panel()).unit(_UNITS[panel.unit]).no_value("None")
            built.interval("10s").max_data_points(100)
            if not panel.bars:
                return built.show_points(common.VisibilityMode.ALWAYS).span_nulls(True)
            built.draw_style(common.GraphDrawStyle.BARS).fill_opacity(80)
            return built.stacking(options.StackingConfig().mode(common.StackingMode.NORMAL))
        case Moments():
            built = _lines(trend.Panel()).x_field("Moment").decimals(0).unit("none")
            built.line_interpolation(common.LineInterpolation.STEP_AFTER)
            return built.data_links([_Built(link) for link in _LINKS["moment"]])
        case Timeline():
            by_lane = {"fields": ["lane"], "keepFields": False, "naming": {"asLabels": True}}
            return (
                statetimeline.Panel()
                .with_transformation(
                    model.DataTransformerConfig("partitionByValues", options=by_lane)
                )
                .display_name("${__field.labels.lane}")
                .mappings([_STATE_COLOURS])
                .merge_values(False)
                .per_page(50)
                .height(16)
            )
        case Table():
            built = table.Panel().height(panel.height)
            for column in panel.columns:
                built.override_by_name(column.title, _properties(column))
            return built


def _lines(built: Any) -> Any:
    key = options.VizLegendOptions().show_legend(True).display_mode(common.LegendDisplayMode.LIST)
    return built.legend(key.placement(common.LegendPlacement.BOTTOM)).min(0).height(8)


def _properties(column: Column) -> list[model.DynamicConfigValue]:
    found: dict[str, Any] = {"unit": _UNITS[column.unit]}
    if column.hidden:
        found["custom.hideFrom.viz"] = True
    if column.unit == "state":
        found |= {"mappings": [_STATE_COLOURS], "custom.cellOptions": {"type": "color-text"}}
    if column.link:
        found["links"] = _LINKS[column.link]
    return [model.DynamicConfigValue(key, value) for key, value in found.items()]


def _cell(column: str) -> str:
    return f"${{__data.fields.{column}:percentencode}}"


def _in_tempo() -> str:
    source = {"type": "tempo", "uid": "TEMPO"}
    query = {"refId": "A", "datasource": source, "queryType": "traceql", "query": "TRACE"}
    panes = json.dumps({"trace": {"datasource": "TEMPO", "queries": [query]}}, separators=",:")
    filled = quote(panes, safe="").replace("TEMPO", "${tempo:percentencode}")
    return f"/explore?schemaVersion=1&panes={filled.replace('TRACE', _cell('Trace'))}"


def _to_run(key: str) -> str:
    """By its key: Grafana decodes a link's escapes, so an id with ``&`` or ``#`` would break it."""
    return f"/d/{_uid('one-run')}?${{index:queryparam}}&var-run_id={key}&var-run={key}"


_LINKS = {
    "run": [
        {
            "title": "Open this run",
            "url": f"{_to_run(_cell('run_key'))}&var-moment="
            f"&from={_cell('run_from')}&to={_cell('run_to')}",
        }
    ],
    "trace": [
        {
            "title": "Open in Jaeger",
            "url": f"${{jaeger:raw}}/trace/{_cell('Trace')}?uiFind={_cell('span_id')}",
            "targetBlank": True,
        },
        {"title": "Open in Tempo", "url": _in_tempo(), "targetBlank": True},
    ],
    "moment": [
        {
            "title": "Show the ledger at this moment",
            "url": _to_run("${run:percentencode}")
            + f"&var-moment={_cell('Moment')}&${{__url_time_range}}",
        }
    ],
}
