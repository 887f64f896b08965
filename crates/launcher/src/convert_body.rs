//! `baton convert-body`.

use anyhow::{Result, ensure};
use baton_body::Body;
use baton_trainer::outputs::Destination;

use crate::cli::ConvertBodyArgs;

pub fn run_convert_body(arguments: &ConvertBodyArgs) -> Result<()> {
    let ConvertBodyArgs { source, out, hand } = arguments;
    ensure!(
        out.extension().is_some_and(|extension| extension == "npz"),
        "--out is {}, expected a name that ends in .npz",
        out.display()
    );
    let destination = Destination::open("convert-body", out)?;
    let (model, key) = match hand {
        true => (Body::convert_makehuman_hand(source)?, "MANO.MODEL_PATH"),
        false => (Body::convert_makehuman_body(source)?, "SMPL.MODEL_PATH"),
    };
    let transaction = destination.begin_transaction()?;
    model.save(&transaction.staged_primary_path())?;
    transaction.commit()?;
    log::info!(
        "Wrote a model of {} vertices and {} joints. Use it with {key}={}",
        model.template.len(),
        model.parents.len(),
        out.display()
    );
    Ok(())
}
