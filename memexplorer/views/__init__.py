"""What people see: text, the HTML card, the chart, the dashboard and exports."""
