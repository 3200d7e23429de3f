//! The report's CPU figures as an SVG bar chart.

use anyhow::Result;
use itertools::Itertools;
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{
    findings::{Report, Row},
    server::Server,
    units::{figure, time},
};

const WIDTH: u32 = 940;
const LINE: u32 = 15;
const FONT: &str = "sans-serif";

fn colour(server: Server) -> RGBColor {
    match server {
        Server::Apiserver => RGBColor(213, 94, 0),
        Server::KUBEVEIL => RGBColor(86, 180, 233),
        Server::WITH_ETCD => RGBColor(0, 114, 178),
        Server::WITH_MAX_STALENESS => RGBColor(204, 121, 167),
        Server::Proxy { .. } => RGBColor(0, 158, 115),
        _ => RGBColor(160, 160, 160),
    }
}

fn label(report: &Report, row: &Row, cpu: f64) -> String {
    let saving = match (row.server, report.saving(&row.scenario, row.server)) {
        (server, Some(times)) if server.is_kubeveil() && times >= 1.0 => {
            format!(" ({}× less)", figure(times))
        }
        _ => String::new(),
    };
    format!("{}: {}{saving}", row.server, time(cpu))
}

/// `None` if the report holds no CPU figure.
pub fn render(report: &Report) -> Result<Option<String>> {
    let bars = report
        .rows
        .iter()
        .filter_map(|row| Some((row, row.cpu_seconds.filter(|&cpu| cpu > 0.0)?)));
    let bars: Vec<_> = bars.collect();
    let Some((least, most)) = bars.iter().map(|bar| bar.1).minmax().into_option() else {
        return Ok(None);
    };
    let groups: Vec<_> = bars.chunk_by(|a, b| a.0.scenario == b.0.scenario).collect();
    let lines = bars.len() + groups.len();
    let left = 10f64.powf((least / 1.5).log10().floor());
    // The right third is room for the labels.
    let right = most * (most / left).powf(0.5);

    let mut svg = String::new();
    let area =
        SVGBackend::with_string(&mut svg, (WIDTH, lines as u32 * LINE + 110)).into_drawing_area();
    area.fill(&WHITE)?;
    let setup = |key| report.setup.get(key).and_then(|value| value.as_str());
    let marked = (!report.warnings.is_empty()).then_some("SEE THE REPORT'S WARNINGS");
    let version = setup("kube-apiserver").map(|version| format!("Kubernetes {version}"));
    let subtitle = [
        setup("hardware"),
        version.as_deref(),
        setup("objects"),
        marked,
    ];
    let title = if bars.iter().any(|bar| bar.0.upstream_cpu_seconds.is_some()) {
        "CPU for one request, event, agent or day, kube-apiserver and etcd included"
    } else {
        "CPU for one request, without the remote kube-apiserver and etcd"
    };
    area.draw_text(title, &(FONT, 22).into(), (16, 12))?;
    area.draw_text(
        &subtitle.iter().flatten().join(" · "),
        &(FONT, 15).into(),
        (16, 38),
    )?;

    let mut chart = ChartBuilder::on(&area)
        .margin_top(60)
        .margin_left(190)
        .margin_right(20)
        .x_label_area_size(50)
        .build_cartesian_2d((left..right).log_scale(), lines as f64..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.08))
        .label_style((FONT, 14))
        .x_label_formatter(&|seconds| time(seconds * (1.0 + 1e-9)))
        .x_desc("logarithmic; shorter is better")
        .draw()?;

    let text = |side| TextStyle::from((FONT, 14)).pos(Pos::new(side, VPos::Center));
    let mut line = 0.5;
    for group in groups {
        let (x, y) = chart.backend_coord(&(left, line + group.len() as f64 / 2.0));
        area.draw_text(&group[0].0.scenario, &text(HPos::Right), (x - 8, y))?;
        for &(row, cpu) in group {
            let corners = [(left, line + 0.08), (cpu, line + 0.92)];
            chart
                .plotting_area()
                .draw(&Rectangle::new(corners, colour(row.server).filled()))?;
            let (x, y) = chart.backend_coord(&(cpu, line + 0.5));
            area.draw_text(&label(report, row, cpu), &text(HPos::Left), (x + 5, y))?;
            line += 1.0;
        }
        line += 1.0;
    }
    area.present()?;
    drop((chart, area));
    Ok(Some(svg))
}
