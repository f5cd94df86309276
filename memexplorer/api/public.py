"""Everything that the package exports."""

from ..rewrite.plan.step import Step as Step
from .cluster import watch as watch
from .controls import Released as Released
from .controls import release as release
from .controls import set_limit as set_limit
from .controls import set_spill as set_spill
from .finding import Finding as Finding
from .fit import Fit as Fit
from .fit import fit as fit
from .largest import Largest as Largest
from .largest import largest as largest
from .measurement import track as track
from .plan import Plan as Plan
from .plan import Verdict as Verdict
from .plan import plan as plan
from .recording import Recording as Recording
from .recording import dashboard as dashboard
from .recording import load as load
from .recording import recording as recording
from .report import Report as Report
from .report import Usage as Usage
from .snapshot import Diff as Diff
from .snapshot import Snapshot as Snapshot
from .snapshot import snapshot as snapshot
