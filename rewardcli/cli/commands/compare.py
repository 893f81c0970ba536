from dataclasses import replace

from rewardcli.cli.groups import HtmlPage, Json, ReplacePage
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output
from rewardcli.services.arguments import CompareOptions


def compare(
    options: CompareOptions,
    html: HtmlPage = None,
    overwrite: ReplacePage = False,
    as_json: Json = False,
) -> None:
    """Say whether a model writes better than its base model.

    Each model continues the same validation prompts, and its text is compared with the corpus's.
    A model is called better only if its gain is more than noise, and more than the base model
    would gain from another temperature.
    """
    from rewardcli.cli.render.compare import show_report
    from rewardcli.cli.render.compare_html import write_page
    from rewardcli.cli.render.page import page_file
    from rewardcli.services.compare import run
    from rewardcli.services.inputs import named_files

    out = Output(as_json)
    with page_file(html, "compare", overwrite, named_files(options)) as page:
        with Bar(out) as bar:
            report = run(replace(options, progress=bar))
        # The verdict is shown first, so that it survives a page that cannot be written.
        out.remarks(report.warnings, report.notes)
        show_report(out, report)
        if page:
            write_page(page.draft, report)
    if html:
        out.note(f"Wrote {html}")
    out.json(vars(report) | {"html": html})
