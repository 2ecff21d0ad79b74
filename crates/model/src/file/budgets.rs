//! The `budget` and `user_budget` tables of a queue.

use super::{ParseError, Value};
use crate::quantity::Decimal;
use crate::{Budget, BudgetPeriod, Weight};

pub(super) const KEYS: &[&str] = &["cpu_hours", "gpu_hours", "cost", "period"];
const LARGEST: u64 = 1_000_000_000_000;

pub(super) fn read(value: Value) -> Result<Budget, ParseError> {
    let table = value.table(KEYS)?;
    let needs = |what: &str| value.error(format!("`{}` needs {what}", value.key()));
    let budget = Budget {
        cpu_hours: table.read("cpu_hours", read_amount)?,
        gpu_hours: table.read("gpu_hours", read_amount)?,
        cost: table.read("cost", read_amount)?,
        period: table
            .read("period", Value::parse::<BudgetPeriod>)?
            .ok_or_else(|| needs(r#"a `period`: "day", "week" or "month""#))?,
    };
    budget.limits().next().map(|_| budget).ok_or_else(|| needs("`cpu_hours`, `gpu_hours` or `cost`"))
}

fn read_amount(value: Value) -> Result<Weight, ParseError> {
    let number = Decimal::parse(value.text()?.trim()).ok().filter(|(_, unit)| unit.is_empty());
    let amount = number.and_then(|(number, _)| number.times(Weight::ONE.0.into())).map(|(it, _)| Weight(it));
    amount
        .filter(|amount| amount.0 <= LARGEST * Weight::ONE.0)
        .ok_or_else(|| value.error(format!("`{}` must be a number from 0 to {LARGEST}", value.key())))
}
