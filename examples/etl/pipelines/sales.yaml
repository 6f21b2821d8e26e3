# yaml-language-server: $schema=../../../docs/pipeline.schema.json
#
# In examples/etl:
#   perdure run pipelines/sales.yaml    once, now
#   perdure worker                      every hour of the working day
name: sales
description: Adds up the orders by region, into out/sales.db.

schedule:
  days: Mon,Tue,Wed,Thu,Fri
  start: 09:00
  end: 18:00
  interval_minutes: 60
  timezone: Europe/Berlin

params:
  source: orders.csv

steps:
  - name: extract
    run: python3 sales.py extract "$PERDURE_PARAM_SOURCE"
    retries: 2
    timeout_seconds: 2m

  - name: transform
    run: python3 sales.py transform
    depends_on: extract

  - name: load
    run: python3 sales.py load
    depends_on: transform

  - name: report
    run: echo "Loaded $ORDERS orders, due at ${PERDURE_SCHEDULED_FOR:-once}"
    env:
      ORDERS: ${{ steps.extract.outputs.orders }}
    depends_on: load
    continue_on_error: true

output:
  orders: ${{ to_number(steps.extract.outputs.orders) }}
