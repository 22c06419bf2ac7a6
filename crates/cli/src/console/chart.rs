//! One measure over time.

use std::time::{Duration, Instant};

use maud::{Markup, html};

use crate::output::duration;

const WIDTH: f64 = 600.;
const HEIGHT: f64 = 100.;
const SHORTEST_SPAN: Duration = Duration::from_secs(60);

pub struct Chart {
    pub title: &'static str,
    pub points: Vec<(Instant, f64)>,
    pub label: fn(f64) -> String,
}

pub fn rate(per_second: f64) -> String {
    if per_second < 10. && per_second > 0. {
        format!("{per_second:.1}/s")
    } else {
        format!("{per_second:.0}/s")
    }
}

pub fn lag(seconds: f64) -> String {
    duration(if seconds < 1. {
        Duration::from_secs_f64(seconds)
    } else {
        Duration::from_secs(seconds as u64)
    })
}

impl Chart {
    fn span(&self) -> Duration {
        self.points.first().map_or(SHORTEST_SPAN, |(at, _)| at.elapsed().max(SHORTEST_SPAN))
    }

    fn peak(&self) -> f64 {
        self.points.iter().map(|(_, value)| *value).fold(0., f64::max)
    }

    fn last(&self) -> String {
        self.points.last().map_or("–".to_owned(), |(_, value)| (self.label)(*value))
    }

    fn plot(&self) -> Markup {
        let span = self.span().as_secs_f64();
        let top = self.peak().max(1.) * 1.1;
        let end = self.points.last().map_or_else(Instant::now, |(at, _)| *at);
        let x = |at: &Instant| WIDTH * (1. - (end - *at).as_secs_f64() / span);
        let line = String::from_iter(
            self.points.iter().map(|(at, value)| format!("{:.1},{:.1} ", x(at), HEIGHT * (1. - value / top))),
        );
        let description =
            format!("{}: {} now, {} at most", self.title, self.last(), (self.label)(self.peak()));
        html! {
            svg.plot viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img" aria-label=(description) {
                @if let Some((first, _)) = self.points.first() {
                    polygon points={ (line) (WIDTH) "," (HEIGHT) " " (format!("{:.1}", x(first))) "," (HEIGHT) } {}
                    polyline points=(line) {}
                }
            }
        }
    }

    pub fn small(&self) -> Markup {
        html! { .spark { (self.plot()) span { (self.last()) } } }
    }

    pub fn large(&self) -> Markup {
        html! {
            figure.chart {
                figcaption { span { (self.title) " " b { (self.last()) } } span.muted { "peak " ((self.label)(self.peak())) } }
                (self.plot())
                .axis.muted { span { (lag(self.span().as_secs_f64())) " ago" } span { "now" } }
            }
        }
    }
}
