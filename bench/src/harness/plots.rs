//! Draws figures as horizontal bars, in SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::figures::{Figures, Spread, Table, number};
use crate::output::indented;

const WIDTH: u32 = 900;
const LABEL_WIDTH: u32 = 310;
const BAR_HEIGHT: u32 = 26;
const FONT: (&str, u32) = ("sans-serif", 16);
/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(240, 228, 66),
    RGBColor(230, 159, 0),
    RGBColor(170, 170, 170),
];

pub struct Plot<'a> {
    pub file: &'a str,
    pub title: &'a str,
    pub table: Table,
    pub rows: &'a [String],
    /// Several are stacked. One alone is drawn with its range.
    pub columns: &'a [&'a str],
}

impl Plot<'_> {
    pub fn draw(&self, figures: &Figures, folder: &Path) -> Result<()> {
        let parts = |row: &str| -> Vec<Option<Spread>> {
            self.columns.iter().map(|column| figures.spread(self.table, row, column)).collect()
        };
        let reach = |row: &str| parts(row).iter().flatten().map(|part| part.high).sum::<f64>();
        let widest = self.rows.iter().map(|row| reach(row)).fold(0.0, f64::max);

        std::fs::create_dir_all(folder)?;
        let path = folder.join(self.file).with_extension("svg");
        let height = BAR_HEIGHT * self.rows.len() as u32 + 90;
        let area = SVGBackend::new(&path, (WIDTH, height)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, ("sans-serif", 20))
            .margin(10)
            .margin_left(LABEL_WIDTH)
            .margin_right(40)
            .x_label_area_size(30)
            .build_cartesian_2d(0.0..widest * 1.15, self.rows.len() as f64..0.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh().max_light_lines(0).x_labels(6).label_style(FONT);
        mesh.x_label_formatter(&|value| number(*value)).draw()?;

        let anchored = |side| TextStyle::from(FONT).pos(Pos::new(side, VPos::Center));
        for (place, row) in self.rows.iter().enumerate() {
            let (middle, mut end, mut label_at) = (place as f64 + 0.5, 0.0, 0.0);
            for (part, colour) in parts(row).into_iter().zip(COLOURS) {
                let Some(Spread { low, median, high }) = part else { continue };
                let is_alone = self.columns.len() == 1;
                let colour = if is_alone && !row.contains("Tidemark") { COLOURS[7] } else { colour };
                let corners = [(end, middle - 0.35), (end + median, middle + 0.35)];
                chart.draw_series([Rectangle::new(corners, colour.filled())])?;
                end += median;
                label_at = if is_alone { high } else { end };
                if is_alone {
                    chart.draw_series([PathElement::new(
                        [(low, middle), (high, middle)],
                        BLACK.stroke_width(2),
                    )])?;
                }
            }
            let (left, y) = chart.backend_coord(&(0.0, middle));
            area.draw_text(row, &anchored(HPos::Right), (left - 8, y))?;
            area.draw_text(
                &number(end),
                &anchored(HPos::Left),
                (chart.backend_coord(&(label_at, middle)).0 + 6, y),
            )?;
        }
        if self.columns.len() > 1 {
            for (column, colour) in self.columns.iter().zip(COLOURS) {
                let swatch = move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour.filled());
                chart.draw_series(std::iter::empty::<Rectangle<_>>())?.label(*column).legend(swatch);
            }
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperRight)
                .label_font(FONT)
                .draw()?;
        }
        area.present()?;
        indented(format_args!("drew {}", path.display()));
        Ok(())
    }
}
