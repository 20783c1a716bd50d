//! `status`: is the copy whole, how fresh is it, and if it is stuck, on what?

mod reading;
mod screen;
mod text;
mod watch;

use std::process::ExitCode;

use tidemark_connect::Result;
use tidemark_control::Context;

use self::reading::Status;
use crate::arguments::Status as Options;
use crate::output::{self, NO};

pub async fn run(context: &Context, options: &Options) -> Result<ExitCode> {
    if options.watch {
        return watch::run(context, options).await.map(|()| ExitCode::SUCCESS);
    }
    let status = Status::read(context).await?;
    if options.json {
        output::json(&status);
    } else {
        text::report(&status, options.all).into_iter().for_each(|line| output::line(line.text));
    }
    Ok(ExitCode::from(if options.check && !status.clean { NO } else { 0 }))
}
