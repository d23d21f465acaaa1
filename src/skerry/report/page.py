"""report.html: a run's findings as one self-contained page.

Each section is a module whose `build_context(view)` returns the variables of the template of the
same name. Its optional `cautions` are shown at the top of the page. A task's section also provides
`about`, which describes the job, and `naive`, which describes the naive baseline.
"""

from importlib import import_module

from markupsafe import Markup

from skerry.report import accuracy, learning, probabilities, record, verdicts
from skerry.report.findings import Findings
from skerry.report.templating import get_template_environment
from skerry.report.view import ReportView

_SECTION_MODULE_BY_TASK = {"regress": "tables", "classify": "tables"}
"""Any other task's module has the task's name."""


def render_report(findings: Findings) -> str:
    view, environment = ReportView(findings), get_template_environment()
    task = findings.job.task or "forecast"
    task_module = import_module(f"skerry.report.{_SECTION_MODULE_BY_TASK.get(task, task)}")
    contexts = {
        module: module.build_context(view)
        for module in (verdicts, task_module, probabilities, accuracy, learning, record)
    }
    common_context = {
        "view": view,
        "job": view.job,
        "task": contexts[task_module],
        "all_cautions": [
            text for context in contexts.values() for text in context.get("cautions", ())
        ],
        "contents": {},
    }
    sections = []
    for module, context in contexts.items():
        template = environment.get_template(f"{module.__name__.rpartition('.')[2]}.html")
        sections.append(Markup(template.render(common_context | context)))
    page = environment.get_template("report.html")
    return page.render(common_context | contexts[verdicts], sections=sections)
